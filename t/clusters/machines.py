"""The lab's hosts as a cluster manager sees them: each with a name and a login."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import textwrap
from pathlib import Path

from processes import Processes

SOURCE = Path(__file__).resolve().parents[2]
EXAMPLES = SOURCE / "examples/clusters"
WORKERS, SERVERS = ("node0", "node1", "node2"), ("cpu0", "cpu1", "cpu2")
NAMES = WORKERS + SERVERS
DEADLINE_SECONDS = 90

# Like the real one, it gives its words to a shell with a login's environment. It notes the port.
SSH = """#!/bin/sh
host= port=22
while :; do
    case $1 in
    -p) port=$2 && shift ;;
    -*) ;;
    *) [ -z "$host" ] && host=$1 || break ;;
    esac
    shift
done
echo "$host:$port" >>{folder}/logins
exec {folder}/"$host"/enter sh -c "$*"
"""

TORCH_TRAINER = """
import os
import bpsr.torch, torch
{joining}
def part(rank):
    return torch.randint(1 << 40, (1 << 20,), generator=torch.Generator().manual_seed(rank))
total = part(torch.distributed.get_rank())
torch.distributed.all_reduce(total)
assert torch.equal(total, sum(map(part, range(6))))
torch.distributed.destroy_process_group()
"""


def section(heading):
    return (SOURCE / "docs/clusters.md").read_text().split(f"\n## {heading}")[1]


def recipe(heading):
    """The commands in the first indented block of a section of docs/clusters.md."""
    block = re.search(r"\n\n((    .*\n)+)", section(heading))[1]
    return re.split(r"(?<!\\)\n", textwrap.dedent(block).strip())


class Machines(Processes):
    """They share the folder home, and have Slurm and the programs of the folder bin."""

    def __init__(self, lab, folder):
        super().__init__(folder)
        self.lab = lab
        self.home, self.bin = folder / "home", folder / "bin"
        for path in (self.home, self.bin):
            path.mkdir()
        self.add_program("ssh", SSH.format(folder=folder))
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        for name in NAMES:
            self.add_name(name, name)
            self._add_login(name)

    def add_program(self, name, text):
        (self.bin / name).write_text(text)
        (self.bin / name).chmod(0o755)

    def train_with_torch(self, joining):
        """Makes train.py a script for PyTorch, which joins its job by the given statements."""
        (self.home / "train.py").write_text(TORCH_TRAINER.format(joining=joining))

    def add_name(self, name, machine):
        with (self.folder / "hosts").open("a") as hosts:
            print(self.lab.address(NAMES.index(machine)), name, file=hosts)

    def _add_login(self, name):
        """Makes the program NAME/enter, which runs its arguments on that machine."""
        own = self.folder / name
        own.mkdir()
        script = (
            f"mount -t overlay -o lowerdir={SOURCE}/build/slurm/usr:/usr overlay /usr && "
            f'mount --bind {self.folder}/hosts /etc/hosts && hostname {name} && exec "$@"'
        )
        login = [
            *("unshare", "--uts", "sh", "-c", script, "sh", "env", "-i", f"--chdir={self.home}"),
            *(f"HOME={self.home}", f"TMPDIR={own}", f"PATH={self.bin}:/usr/bin:/bin:/usr/sbin"),
            *("OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "TRAINER_STEPS=10"),
            *(f"SLURM_CONF={self.folder}/slurm.conf", f"BPSR_COUNTERS_DIR={self.folder}"),
            *("PYTHONDONTWRITEBYTECODE=1", "OMP_NUM_THREADS=1"),
            # Measured on these links, which are as fast as a busy processor, it would be chance.
            "BPSR_SERVER_SHARE=100",
        ]
        # ip netns exec gives it mounts of its own.
        command = shlex.join(self.lab.command(NAMES.index(name), login))
        (own / "enter").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (own / "enter").chmod(0o755)

    def start(self, name, line):
        command = [self.folder / name / "enter", "bash", "-c", line]
        return self.spawn(*command, role=name, stdin=subprocess.DEVNULL)

    def run(self, name, line):
        """What it printed."""
        return self.start(name, line).finish(seconds=DEADLINE_SECONDS, errors="replace").stdout

    def processes(self):
        """The machine and the program of each, by its id."""
        machines = {
            os.stat(f"/run/netns/{self.lab.namespace(host)}").st_ino: name
            for host, name in enumerate(NAMES)
        }
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, KeyError):
                machine = machines[(path / "ns/net").stat().st_ino]
                found[int(path.name)] = (machine, (path / "comm").read_text().strip())
        return found

    def check_servers_summed(self, ranks):
        """The ranks have checked their results. They made none, and each server sent some."""
        paths = [*self.folder.glob("rank-*.json"), *self.folder.glob("counters-*/rank-*.json")]
        counters = [json.loads(path.read_text()) for path in paths]
        summed = [sum(core["summed_bytes"] for core in each["cores"]) for each in counters]
        assert summed == [0] * ranks
        for name in SERVERS:
            assert self.lab.sent_bytes(NAMES.index(name)) > 1 << 20, f"no server ran on {name}"

    def close(self):
        """Daemons leave their parents, but not their machines."""
        super().close()
        while left := self.processes():
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
