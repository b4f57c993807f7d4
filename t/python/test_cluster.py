"""The README's commands for several machines, run on the lab as they are written."""

import itertools
import json
import os
import pathlib
import re
import sysconfig
import textwrap

import pytest
from lab import Lab
from processes import wait_for_success

ROOT = pathlib.Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
WORKERS, SERVERS = (0, 1, 2), (3, 4, 5)
HOSTS_BY_COMMENT = {
    "on node0": WORKERS[:1],
    "on each of 3 spare machines": SERVERS,
    "on each of 3 workers": WORKERS,
}
EXAMPLE_STEPS, EXAMPLE_GRADIENT_BYTES = 101, 4 * (17 * 64 + 65 * 2)

pytestmark = pytest.mark.slow


def readme_commands():
    """Each command of the block, by its comment, which says where to run it."""
    lines = README.read_text().splitlines()
    lines = itertools.dropwhile(lambda line: not line.startswith("On several machines"), lines)
    lines = itertools.dropwhile(lambda line: not line.startswith("    "), lines)
    block = "\n".join(itertools.takewhile(lambda line: line.startswith("    "), lines))
    commands = re.split(r"(?<!\\)\n", textwrap.dedent(block))
    return {command.rpartition("# ")[2]: command for command in commands}


@pytest.fixture
def lab():
    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    with Lab(len(WORKERS + SERVERS)) as built:
        yield built


@pytest.fixture
def homes(lab, tmp_path):
    """A folder for each host, which share only the default token file."""
    folders = [tmp_path / f"host-{host}" for host in range(lab.hosts)]
    for folder in folders:
        folder.mkdir()
        (folder / "examples").symlink_to(ROOT / "examples")
    return folders


@pytest.fixture
def start(lab, homes, bpsr_run, processes):
    """Runs a line of shell on a host, and ends it with the test."""
    path = [str(bpsr_run.parent), sysconfig.get_path("scripts"), os.environ["PATH"]]
    processes.settings |= {
        "PATH": os.pathsep.join(path),
        "OMP_NUM_THREADS": 1,
        # Measuring the servers would add to the counters, and vary with the load.
        "BPSR_SERVER_SHARE": 100,
    }

    def start(host, line):
        shell = [
            "env",
            "-C",
            str(homes[host]),
            "bash",
            "-c",
            line.replace("node0", lab.address(WORKERS[0])),
        ]
        variables = {"NODE": host, "BPSR_COUNTERS_DIR": homes[host]}
        command = lab.command(host, shell)
        return processes.spawn(*command, env=variables, role=f"host-{host}", polite=True)

    return start


def counter(home, role, name):
    (path,) = home.glob(f"{role}-*.json")
    return sum(core[name] for core in json.loads(path.read_text())["cores"])


def test_torchrun_on_several_machines_with_servers(homes, start):
    commands = readme_commands()
    assert list(commands) == list(HOSTS_BY_COMMENT)

    places = [(host, comment) for comment, hosts in HOSTS_BY_COMMENT.items() for host in hosts]
    wait_for_success([start(host, commands[comment]) for host, comment in places], seconds=180)

    summed = [counter(homes[host], "server", "summed_bytes") for host in SERVERS]
    assert all(summed)
    assert sum(summed) >= EXAMPLE_STEPS * EXAMPLE_GRADIENT_BYTES
    assert not any(counter(homes[host], "rank", "summed_bytes") for host in WORKERS)
