"""The commands of docs/diloco.md, run on the lab as they are written, with each site behind NAT."""

import contextlib
import os
import pathlib
import re
import subprocess
import sysconfig
import textwrap

import pytest
from lab import Lab
from processes import wait_for_success, wait_until

ROOT = pathlib.Path(__file__).resolve().parents[2]
HUB, SITES, STEPS = 0, (1, 2), 200
# Both sites have the same private address, as homes and offices do.
GATEWAY = """
ip link add lan type veth peer name eth0 netns $0 && ip address add 192.168.0.1/24 dev lan &&
ip link set lan up && ip -n $0 address add 192.168.0.2/24 dev eth0 && ip -n $0 link set eth0 up &&
ip -n $0 link set lo up && ip -n $0 route add default via 192.168.0.1 &&
sysctl -q net.ipv4.ip_forward=1 && nft 'add table ip nat;
    add chain ip nat out { type nat hook postrouting priority 100; };
    add rule ip nat out oifname eth0 masquerade'
"""
FIREWALL = """nft 'add table ip hub; add chain ip hub in { type filter hook input priority 0; };
    add rule ip hub in iifname eth0 tcp dport != { 9000, 9001 } drop'"""
# ip netns exec gives it mounts of its own.
LOGIN = 'mount --bind ../hosts /etc/hosts && hostname "$0" && exec bash -c "$1"'
SCP = '#!/bin/sh\nexec cp "$1" "../$(echo "$2" | tr : /)" "$3"\n'

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def commands_for(place):
    block = re.search(r"\n\n((    .*\n)+)", (ROOT / "docs/diloco.md").read_text())[1]
    commands = re.split(r"(?<!\\)\n", textwrap.dedent(block).strip())
    return [line for line, _, where in (c.rpartition("# ") for c in commands) if where == place]


@pytest.fixture
def namespaces():
    """Of the hub and the sites, by name, and the hub's address."""
    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    with Lab(1 + len(SITES), "100mbit") as lab, contextlib.ExitStack() as stack:
        found = {"hub": lab.namespace(HUB)}
        subprocess.run(lab.command(HUB, ["sh", "-c", FIREWALL]), check=True)
        for site in SITES:
            found[f"site{site}"] = name = f"{lab.namespace(site)}-inside"
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            subprocess.run(lab.command(site, ["sh", "-c", GATEWAY, name]), check=True)
        yield found, lab.address(HUB)


def test_two_sites_train_through_one_public_server(namespaces, tmp_path, bpsr_run, processes):
    places, address = namespaces
    (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{address} hub\n")
    (tmp_path / "scp").write_text(SCP)
    (tmp_path / "scp").chmod(0o755)
    path = [tmp_path, bpsr_run.parent, sysconfig.get_path("scripts"), os.environ["PATH"]]
    processes.settings |= {"PATH": os.pathsep.join(map(str, path)), "XDG_CONFIG_HOME": None}

    def start(place, line):
        home = tmp_path / place
        if not home.exists():
            home.mkdir()
            (home / "examples").symlink_to(ROOT / "examples")
        login = ["unshare", "--uts", "env", "-C", home, "sh", "-c", LOGIN, place, line]
        command = ["ip", "netns", "exec", places[place], *login]
        return processes.spawn(*command, env={"HOME": home}, role=place, polite=True)

    daemons = [start("hub", line) for line in commands_for("on the hub")]
    wait_until((tmp_path / "hub/.config/bpsr/token").exists, "the token")
    *preparations, training = commands_for("at each site")
    script = " && ".join([*preparations, f"{training} --steps {STEPS}"])
    sites = [start(f"site{site}", script) for site in SITES]
    wait_for_success([*sites, *daemons], seconds=300)

    printed = "".join(site.printed() for site in sites)
    [first] = re.findall(r"step 0: validation loss (\S+)", printed)
    lasts = re.findall(r"of 2: final loss (\S+)", printed)
    assert lasts == lasts[:1] * 2
    assert float(lasts[0]) < 0.7 * float(first)
