"""A job of the real programs, on a lab or on loopback, and what can be seen of it from outside."""

from __future__ import annotations

import ctypes
import json
import os
import re
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from lab.interrupts import uninterrupted
from lab.lab import Lab

PROGRAMS = {"scheduler": "bpsr-sched", "server": "bpsr-server", "worker": "bpsr-bench"}
# Anything inherited that bpsr reads would make the settings no longer the defaults.
SETTING_NAMES = re.compile(
    r"(BPSR|BYTEPS|DMLC|PS|OMPI|PMIX?|MPI|SLURM|MASTER|TORCHELASTIC)_.*"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)"
)
POLL_SECONDS = 0.1


class JobError(Exception):
    """A process failed, or the job ran out of time. The text includes the processes' output."""


@dataclass(frozen=True)
class Plan:
    """What to run. Each worker is a machine of its own, and runs bpsr-bench with flags."""

    build: Path
    workers: int
    servers: int
    flags: Sequence[str]
    settings: Mapping[str, str]
    timeout_seconds: float
    script: Sequence[str] = ()
    """A command to run in place of bpsr-bench, with the variables that torchrun would give it."""


@dataclass
class Node:
    """One process of a job."""

    role: str
    name: str
    process: subprocess.Popen[bytes]
    log: Path
    peak_resident_bytes: int = 0
    """As of the job's last poll."""

    def cpu_seconds(self) -> float:
        """The processor time of all its threads so far. The counts in /proc are too coarse."""
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.process.pid, ctypes.byref(clock)) != 0:
            raise JobError(f"{self.name} ended before its processor time was read")
        return time.clock_gettime(clock.value)

    def note_memory(self) -> None:
        """Updates peak_resident_bytes. The peak that wait4 gives would include Python's."""
        if self.process.poll() is None:
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            if match := re.search(r"^VmHWM:\s*(\d+) kB", status, re.MULTILINE):
                self.peak_resident_bytes = int(match[1]) * 1024

    def said(self) -> str:
        """Its standard error so far."""
        return self.log.read_text(errors="replace")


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
class Job:
    """A context manager that starts the processes and always ends them.

    On a lab the workers take the first hosts and the servers the next; the scheduler shares worker
    0's. Without one, all run on loopback.
    """

    def __init__(self, plan: Plan, lab: Lab | None = None) -> None:
        self.nodes: list[Node] = []
        self._plan = plan
        self._lab = lab
        self._folder = tempfile.TemporaryDirectory(prefix="bpsr-job-")
        self._deadline = time.monotonic() + plan.timeout_seconds
        self._environment = {
            **{key: value for key, value in os.environ.items() if not SETTING_NAMES.fullmatch(key)},
            "DMLC_PS_ROOT_URI": lab.address(0) if lab else "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(free_port()),
            "DMLC_NUM_WORKER": str(plan.workers),
            "DMLC_NUM_SERVER": str(plan.servers),
            "BPSR_TOKEN": secrets.token_hex(16),
            **plan.settings,
        }

    def __enter__(self) -> Job:
        try:
            self._start("scheduler", 0, host=0)
            for server in range(self._plan.servers):
                self._start("server", server, host=self._plan.workers + server)
            for worker in range(self._plan.workers):
                self._start("worker", worker, host=worker)
        except BaseException:
            self._end()
            raise
        return self

    def __exit__(self, *_exception: object) -> None:
        self._end()

    def with_role(self, role: str) -> list[Node]:
        """The nodes that are a "scheduler", a "server" or a "worker"."""
        return [node for node in self.nodes if node.role == role]

    def wait_until(self, condition: Callable[[], bool], watch_memory: bool = False) -> None:
        """Polls until condition holds. Raises JobError if it no longer can."""
        while True:
            statuses = [node.process.poll() for node in self.nodes]
            if any(statuses):
                # Lets the others say what they saw.
                time.sleep(5 * POLL_SECONDS)
                raise self._failure("the job failed")
            if condition():
                return
            if None not in statuses:
                raise self._failure("the job ended early")
            if time.monotonic() > self._deadline:
                limit = self._plan.timeout_seconds
                raise self._failure(f"the job was not done in {limit:g} s; see --timeout")
            if watch_memory:
                for node in self.nodes:
                    node.note_memory()
            time.sleep(POLL_SECONDS)

    def finish(self, watch_memory: bool = False) -> dict[str, Any]:
        """Waits for every process to succeed, and returns worker 0's JSON document."""
        self.wait_until(lambda: all(n.process.returncode == 0 for n in self.nodes), watch_memory)
        printed = self.with_role("worker")[0].log.with_suffix(".out").read_text()
        document: dict[str, Any] = json.loads(printed)
        return document

    def _start(self, role: str, index: int, host: int) -> None:
        name = f"{role} {index}"
        command = [str(self._plan.build / PROGRAMS[role])]
        environment = {**self._environment, "DMLC_ROLE": role}
        if role == "worker" and self._plan.script:
            command = [*self._plan.script, *self._plan.flags]
            environment |= self._torchrun_variables(index)
        elif role == "worker":
            command += ["--json", *self._plan.flags]
            environment["DMLC_WORKER_ID"] = str(index)
        log = Path(self._folder.name, f"{name}.log")
        with uninterrupted(), log.open("wb") as stderr, log.with_suffix(".out").open("wb") as out:
            process = subprocess.Popen(
                self._lab.command(host, command) if self._lab else command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=stderr,
            )
            self.nodes.append(Node(role, name, process, log))

    def _torchrun_variables(self, rank: int) -> dict[str, str]:
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(self._plan.workers),
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "MASTER_ADDR": self._environment["DMLC_PS_ROOT_URI"],
            "MASTER_PORT": str(int(self._environment["DMLC_PS_ROOT_PORT"]) + 1),
        }

    def _failure(self, summary: str) -> JobError:
        lines = [summary]
        for node in self.nodes:
            status = node.process.poll()
            lines.append(f"  {node.name}: {'running' if status is None else f'status {status}'}")
            lines += [f"    {line}" for line in node.said().splitlines()[-20:]]
        return JobError("\n".join(lines))

    def _end(self) -> None:
        with uninterrupted():
            for node in self.nodes:
                node.process.kill()
            for node in self.nodes:
                node.process.wait()
            self._folder.cleanup()
