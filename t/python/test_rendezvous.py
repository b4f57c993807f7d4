"""How torch's ranks find their scheduler, their secret and their time limit."""

import pathlib
import subprocess
import sys

import pytest
from lab import Lab
from processes import Processes, wait_for_success
from warm import VARIABLES

RANKS = pathlib.Path(__file__).parent / "rendezvous" / "ranks.py"


def run_together(folder, commands):
    with Processes(folder) as ranks:
        wait_for_success([ranks.spawn(*each, env=VARIABLES) for each in commands], seconds=180)


def test_on_one_machine(torch_python, tmp_path):
    run_together(tmp_path, [[torch_python, RANKS, str(rank)] for rank in range(2)])


def test_on_two_machines_of_several_networks(tmp_path):
    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    with Lab(2) as lab:
        for host, change in [
            (0, "address add 198.19.0.1/32 dev lo"),
            (1, "address add 198.19.0.1/32 dev lo"),
            (0, "address add 198.19.1.1/32 dev lo"),
            (1, "route add 198.19.1.0/24 via 198.18.0.200"),
        ]:
            subprocess.run(lab.command(host, ["ip", *change.split()]), check=True)
        arguments = [lab.address(0), lab.address(1)]
        commands = [lab.command(r, [sys.executable, RANKS, str(r), *arguments]) for r in range(2)]
        run_together(tmp_path, commands)
