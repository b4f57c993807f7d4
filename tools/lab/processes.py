"""Processes that run together, on a lab or on loopback, and what can be seen of them outside."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import json
import os
import re
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from lab.interrupts import uninterrupted
from lab.lab import Lab

# Anything inherited that bpsr reads would make the settings no longer the defaults.
SETTING_NAMES = re.compile(
    r"(BPSR|BYTEPS|DMLC|PS|OMPI|PMIX?|MPI|SLURM|MASTER|TORCHELASTIC)_.*"
    r"|(HOROVOD|MV2|JSM|FLUX|PALS|ALPS|SM|AWS_BATCH)_.*|TF_CONFIG"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)"
)
POLL_SECONDS = 0.1
LAUNCHER_EXIT_SECONDS = 10


class JobError(Exception):
    """A process failed, or the job ran out of time. The text includes the processes' output."""


@dataclass
class Node:
    """One process of a job."""

    role: str
    name: str
    host: int
    process: subprocess.Popen[bytes]
    log: Path
    peak_resident_bytes: int = 0
    """As of the job's last poll."""
    total_cpu_seconds: float = 0
    """Once it has ended."""

    def poll(self) -> int | None:
        """Its exit status, or None while it runs."""
        if self.process.returncode is None:
            pid, status, usage = os.wait4(self.process.pid, os.WNOHANG)
            if pid != 0:
                self.process.returncode = os.waitstatus_to_exitcode(status)
                self.total_cpu_seconds = usage.ru_utime + usage.ru_stime
        return self.process.returncode

    def cpu_seconds(self) -> float:
        """The processor time of all its threads so far. The counts in /proc are too coarse."""
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.process.pid, ctypes.byref(clock)) != 0:
            raise JobError(f"{self.name} ended before its processor time was read")
        return time.clock_gettime(clock.value)

    def note_memory(self) -> None:
        """Updates peak_resident_bytes. The peak that wait4 gives would include Python's."""
        if self.poll() is None:
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            if match := re.search(r"^VmHWM:\s*(\d+) kB", status, re.MULTILINE):
                self.peak_resident_bytes = int(match[1]) * 1024

    def said(self) -> str:
        """Its standard error so far."""
        return self.log.read_text(errors="replace")

    def printed(self) -> str:
        """Its standard output so far."""
        return self.log.with_suffix(".out").read_text(errors="replace")


def free_port() -> int:
    """A free port below the ephemeral range, where no outgoing connection will take it."""
    for _ in range(100):
        port = 20000 + secrets.randbelow(10000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise JobError("no port from 20000 to 29999 is free on loopback; end what holds them")


@final
class Processes:
    """A context manager that always ends what was started in it.

    A process whose role is "launcher" is asked to end, so that it takes its children along.
    """

    def __init__(self, lab: Lab | None, timeout_seconds: float) -> None:
        self.nodes: list[Node] = []
        self.lab = lab
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        self._timeout_seconds = timeout_seconds
        self._deadline = time.monotonic() + timeout_seconds
        self._folder = tempfile.TemporaryDirectory(prefix="bpsr-job-")
        self.folder = Path(self._folder.name)

    def __enter__(self) -> Processes:
        return self

    def __exit__(self, *_exception: object) -> None:
        with uninterrupted():
            for node in self.with_role("launcher"):
                node.process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    node.process.wait(LAUNCHER_EXIT_SECONDS)
            for node in self.nodes:
                node.process.kill()
            for node in self.nodes:
                node.process.wait()
            self._folder.cleanup()

    def address(self, host: int) -> str:
        """Where the other processes reach the host."""
        return self.lab.address(host) if self.lab else "127.0.0.1"

    def start(
        self, role: str, host: int, command: Sequence[str], variables: Mapping[str, str]
    ) -> Node:
        """Starts the role's next process. Without a lab, host has no effect."""
        name = f"{role} {next(self._numbers[role])}"
        inherited = {k: v for k, v in os.environ.items() if not SETTING_NAMES.fullmatch(k)}
        log = self.folder / f"{name}.log"
        with uninterrupted(), log.open("wb") as stderr, log.with_suffix(".out").open("wb") as out:
            process = subprocess.Popen(
                self.lab.command(host, command) if self.lab else command,
                env={**inherited, "XDG_CONFIG_HOME": str(self.folder), **variables},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=stderr,
            )
            self.nodes.append(Node(role, name, host, process, log))
        return self.nodes[-1]

    def with_role(self, role: str) -> list[Node]:
        """The role's nodes, in the order that they were started."""
        return [node for node in self.nodes if node.role == role]

    def wait_until(self, condition: Callable[[], bool], watch_memory: bool = False) -> None:
        """Polls until condition holds. Raises JobError if it no longer can."""
        while True:
            statuses = [node.poll() for node in self.nodes]
            if any(statuses):
                # Lets the others say what they saw.
                time.sleep(5 * POLL_SECONDS)
                raise self._failure("the job failed")
            if condition():
                return
            if None not in statuses:
                raise self._failure("the job ended early")
            if time.monotonic() > self._deadline:
                limit = self._timeout_seconds
                raise self._failure(f"the job was not done in {limit:g} s; see --timeout")
            if watch_memory:
                for node in self.nodes:
                    node.note_memory()
            time.sleep(POLL_SECONDS)

    def finish(self, speaker: str = "worker", watch_memory: bool = False) -> dict[str, Any]:
        """Waits for all to succeed, and returns the JSON document of the first with that role."""
        self.wait_until(lambda: all(n.process.returncode == 0 for n in self.nodes), watch_memory)
        node = self.with_role(speaker)[0]
        try:
            document: dict[str, Any] = json.loads(node.printed())
        except ValueError:
            raise self._failure(f"{node.name} printed no JSON document") from None
        return document

    def _failure(self, summary: str) -> JobError:
        lines = [summary]
        for node in self.nodes:
            status = node.poll()
            lines.append(f"  {node.name}: {'running' if status is None else f'status {status}'}")
            lines += [f"    {line}" for line in node.said().splitlines()[-20:]]
        return JobError("\n".join(lines))
