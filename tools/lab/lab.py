"""Hosts on one machine, each with a full-duplex link of a set rate and delay to one switch.

The hosts and the switch are network namespaces with no route out. Needs root and iproute2.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import final

from lab.interrupts import uninterrupted

MAX_HOSTS = 254
RATE_UNITS = {"kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
TOOL_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "wirefilter": "vde-wirefilter"}
TAP_SECONDS = 10


class LabError(Exception):
    """The lab can't be built or changed. The text gives the cause and the remedy."""


def bits_per_second(rate: str) -> float:
    """Reads a rate as tc writes it, such as 1gbit. Raises ValueError."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg]bit)", rate.lower())
    if match is None or float(match[1]) == 0:
        raise ValueError(f"{rate!r} is not a rate; give one such as 1gbit or 500mbit")
    return float(match[1]) * RATE_UNITS[match[2]]


def _find_tool(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if path is None:
        raise LabError(f"the lab needs the program {name}; install {TOOL_PACKAGES[name]}")
    return path


def _run(line: str) -> str:
    tool, *arguments = line.split()
    # In a session of its own, a second Ctrl-C can't end a command of the clean-up.
    done = subprocess.run(
        [_find_tool(tool), *arguments],
        capture_output=True,
        text=True,
        check=False,
        start_new_session=True,
    )
    if done.returncode != 0:
        raise LabError(
            f"'{line}' failed: {done.stderr.strip()}; the lab needs the rights to make network "
            "namespaces (in a container, --privileged) and a kernel with veth, bridge and tbf"
        )
    return done.stdout


def _port(host: int, card: int) -> str:
    return f"port{host}-{card}" if card else f"port{host}"


@final
class Lab:
    """A context manager that builds the lab and always removes it. Hosts count from 0.

    With no rate, the links are as fast as the processor. The loss is random, from host to host.
    Each further card is on a subnet and a switch of its own, with the same rate and no delay.
    Whoever starts a process on a host ends it, before the lab is left.
    """

    def __init__(
        self,
        hosts: int,
        rate: str | None = "1gbit",
        round_trip_ms: float = 0,
        loss_percent: float | None = None,
        cards: int = 1,
    ) -> None:
        if not 1 <= hosts <= MAX_HOSTS:
            raise LabError(f"a lab can't have {hosts} hosts; ask for 1 to {MAX_HOSTS}")
        self.hosts = hosts
        self._rate = rate
        self._cards = cards
        # A round trip crosses two links, twice.
        self._delay_ms = round_trip_ms / 4
        self._loss_percent = loss_percent or 0
        self._has_wires = round_trip_ms > 0 or loss_percent is not None
        self._has_netem = False
        self._wires: list[subprocess.Popen[bytes]] = []
        self._name = f"bpsr-{os.getpid()}-{secrets.token_hex(3)}"
        self._switch = f"{self._name}-switch"
        self._namespaces: list[str] = []

    @staticmethod
    def why_unavailable() -> str | None:
        """The reason that no lab can be built here, or None if one can."""
        try:
            with Lab(1):
                return None
        except LabError as error:
            return str(error)

    def __enter__(self) -> Lab:
        if os.geteuid() != 0:
            raise LabError("the lab is made of network namespaces, which need root; use sudo")
        try:
            self._add_namespace(self._switch)
            for card in range(self._cards):
                _run(f"ip -n {self._switch} link add bridge{card} up type bridge")
            self._has_netem = self._has_wires and self._probe_netem()
            for host in range(self.hosts):
                self._add_host(host)
        except BaseException:
            self._remove()
            raise
        return self

    def __exit__(self, *_exception: object) -> None:
        self._remove()

    def address(self, host: int, card: int = 0) -> str:
        """The host's address on a card, from the range that is reserved for benchmarks."""
        return f"198.18.{card}.{host + 1}"

    def command(self, host: int, arguments: Sequence[str | os.PathLike[str]]) -> list[str]:
        """A command that runs arguments on the host, under the command's own process id."""
        prefix = [_find_tool("ip"), "netns", "exec", self.namespace(host)]
        return prefix + [os.fspath(argument) for argument in arguments]

    def set_rate(self, host: int, rate: str, card: int = 0) -> None:
        """Puts a token bucket at each end of the host's link."""
        bucket = f"tbf rate {bits_per_second(rate):.0f}bit burst 256kb latency 20ms"
        for namespace, device in self._ends(host, card):
            _run(f"tc -n {namespace} qdisc replace dev {device} root {bucket}")

    def set_loss(self, percent: float) -> None:
        """Changes the loss of a lab that was given a round trip or a loss, even one of 0."""
        self._loss_percent = percent
        for wire in self._wires:
            assert wire.stdin is not None
            wire.stdin.write(f"loss {percent / 2:f}\n".encode())
            wire.stdin.flush()
        for host in range(self.hosts * self._has_netem):
            self._set_netem(host)

    def set_congestion(self, algorithm: str) -> None:
        """Sets every host's default for new connections. Any kernel allows reno."""
        setting = f"net.ipv4.tcp_congestion_control={algorithm}"
        for host in range(self.hosts):
            _run(f"ip netns exec {self.namespace(host)} sysctl -w {setting}")

    def lock_congestion(self, algorithm: str) -> None:
        """Gives every connection between hosts this one, which no process may change."""
        for host in range(self.hosts):
            route = f"198.18.0.0/24 dev eth0 congctl lock {algorithm}"
            _run(f"ip -n {self.namespace(host)} route replace {route}")

    def cut(self, host: int, card: int = 0) -> None:
        """Drops the host's packets silently, as a power cut would. Its link stays up."""
        _run(f"ip -n {self._switch} link set {_port(host, card)} nomaster")

    def mend(self, host: int, card: int = 0) -> None:
        """Undoes cut."""
        _run(f"ip -n {self._switch} link set {_port(host, card)} master bridge{card} up")

    def sent_bytes(self, host: int, card: int = 0) -> int:
        """What the host has put on its link, headers included."""
        name = self.namespace(host)
        # The device counts one header for all the segments of a large packet; the bucket, each.
        bucket = json.loads(_run(f"tc -n {name} -s -j qdisc show dev eth{card}"))[0]
        if bucket["kind"] == "tbf":
            return int(bucket["bytes"])
        (device,) = json.loads(_run(f"ip -n {name} -s -j link show dev eth{card}"))
        return int(device["stats64"]["tx"]["bytes"])

    def namespace(self, host: int) -> str:
        """The host's name for ip netns."""
        return f"{self._name}-{host}"

    def _ends(self, host: int, card: int) -> list[tuple[str, str]]:
        return [(self.namespace(host), f"eth{card}"), (self._switch, _port(host, card))]

    def _add_namespace(self, name: str) -> None:
        with uninterrupted():
            _run(f"ip netns add {name}")
            self._namespaces.append(name)

    def _add_host(self, host: int) -> None:
        name = self.namespace(host)
        self._add_namespace(name)
        _run(f"ip -n {name} link set lo up")
        for card in range(self._cards):
            self._add_card(host, card)

    def _add_card(self, host: int, card: int) -> None:
        name, port = self.namespace(host), _port(host, card)
        if card > 0 or not self._has_wires:
            _run(f"ip -n {self._switch} link add {port} type veth peer name eth{card} netns {name}")
        elif self._has_netem:
            self._add_netem_wire(host)
        else:
            self._add_filtered_wire(host)
        self.mend(host, card)
        _run(f"ip -n {name} address add {self.address(host, card)}/24 dev eth{card}")
        _run(f"ip -n {name} link set eth{card} up")
        if self._rate is not None:
            self.set_rate(host, self._rate, card)

    def _probe_netem(self) -> bool:
        try:
            _run(f"tc -n {self._switch} qdisc add dev lo root netem")
        except LabError:
            return False
        return True

    def _add_netem_wire(self, host: int) -> None:
        """Two cables and a bridge, so that the delay is clear of the sender's queue."""
        add, name = f"ip -n {self._switch} link add", self.namespace(host)
        _run(f"{add} wire{host} up type bridge")
        _run(f"{add} near{host} up master wire{host} type veth peer name eth0 netns {name}")
        _run(f"{add} far{host} up master wire{host} type veth peer name port{host}")
        self._set_netem(host)

    def _set_netem(self, host: int) -> None:
        # A packet crosses two links.
        netem = f"netem delay {self._delay_ms:f}ms loss {self._loss_percent / 2:f}% limit 100000"
        for device in (f"near{host}", f"far{host}"):
            _run(f"tc -n {self._switch} qdisc replace dev {device} root {netem}")

    def _add_filtered_wire(self, host: int) -> None:
        """Two tap devices, with wirefilter carrying the packets between them."""
        with tempfile.NamedTemporaryFile("w") as plug:
            # wirefilter ends its first plug at a colon, but the plug can be a file that names one.
            Path(plug.name).write_text(f"tap://near{host}\n")
            command = [_find_tool("ip"), "netns", "exec", self._switch, _find_tool("wirefilter")]
            command += ["-v", f"{plug.name}:tap://port{host}"]
            # It drops fractions of a millisecond, so one direction takes the other's.
            inward_ms = int(self._delay_ms)
            command += ["-d", f"LR{inward_ms}", "-d", f"RL{2 * self._delay_ms - inward_ms:f}"]
            command += ["-l", f"{self._loss_percent / 2:f}"]
            with uninterrupted():
                # Its input is a console, which has to stay open.
                wire = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                self._wires.append(wire)
            deadline = time.monotonic() + TAP_SECONDS
            while f" port{host}:" not in _run(f"ip -n {self._switch} -o link show"):
                if wire.poll() is not None or time.monotonic() > deadline:
                    raise LabError(
                        "wirefilter made no tap device; a delay needs /dev/net/tun, or a kernel "
                        "with netem"
                    )
                time.sleep(0.01)
        _run(f"ip -n {self._switch} link set near{host} netns {self.namespace(host)} name eth0")

    def _remove(self) -> None:
        with uninterrupted():
            while self._wires:
                with self._wires.pop() as wire:
                    wire.kill()
            left = []
            while self._namespaces:
                name = self._namespaces.pop()
                try:
                    _run(f"ip netns delete {name}")
                except LabError:
                    left.append(name)
            if left:
                raise LabError(f"{', '.join(left)} could not be removed; use 'ip netns delete'")
