"""What the tests of bpsr-run and bpslaunch share."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from processes import DEADLINE_SECONDS, wait_until

SHOW_ENVIRONMENT = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
ONE_WORKER = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1"}
TWO_WORKERS = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "2", "DMLC_PS_ROOT_URI": "127.0.0.1"}
UNDER_GDB = {**ONE_WORKER, "BYTEPS_ENABLE_GDB": "1"}

# Shell functions with which children take turns through files, in place of sleeping.
TURNS = """
await() { until [ -s "$1" ]; do sleep 0.01; done; }
mark() { echo "${2:-$$}" > "$1"; }
await_death() { await "$1"; while [ -e "/proc/$(cat "$1")" ]; do :; done; }
"""

# Each rank leaves a child, and an orphan in a session of its own that ignores polite signals.
FAMILY = """
sleep 600 & mark child$RANK $!
(setsid sh -c 'trap "" TERM INT HUP; echo $$ > orphan$RANK; exec sleep 600' &)
await orphan$RANK; mark rank$RANK
"""


def shell(script):
    return ["sh", "-c", TURNS + script]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def read_until(fd, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([fd], [], [], DEADLINE_SECONDS)[0], seen
        more = os.read(fd, 4096)
        assert more, seen
        seen += more
    return seen


def write_program(path, script):
    path.write_text("#!/bin/sh\n" + TURNS + script)
    path.chmod(0o755)


def restore_signals():
    """A test run in the background, or under nohup, inherits some as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Launcher:
    """Starts bpsr-run as a shell would, with pipes for its output."""

    def __init__(self, program, processes):
        self.program = program
        self.folder = processes.folder
        self._processes = processes
        processes.settings["NVIDIA_VISIBLE_DEVICES"] = None

    def start(self, *arguments, before=(), **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        session = {"start_new_session": True, "preexec_fn": restore_signals}
        command = [*before, self.program, *arguments]
        return self._processes.spawn(*command, **session, **(pipes | options))

    def run(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).finish(status)

    def environments(self, *arguments, **options):
        lines = self.run(*arguments, *SHOW_ENVIRONMENT, **options).stdout.splitlines()
        found = [json.loads(line[line.index("{") :]) for line in lines if "{" in line]
        return sorted(found, key=lambda env: (env.get("RANK"), env["BYTEPS_LOCAL_RANK"]))

    def stand_in_daemons(self, scheduler, server):
        """Moves to a copy of the launcher that has these scripts beside it."""
        home = self.folder / "bin"
        home.mkdir()
        self.program = shutil.copy(self.program, home)
        write_program(home / "bpsr-sched", scheduler)
        write_program(home / "bpsr-server", server)

    def marked(self, name):
        path = self.folder / name
        wait_until(lambda: path.exists() and path.read_text().endswith("\n"), name)
        return int(path.read_text())

    def family(self):
        return [self.marked(f"{who}{n}") for who in ("rank", "child", "orphan") for n in (0, 1)]


def includes(mapping, **wanted):
    return {name: mapping.get(name) for name in wanted} == wanted
