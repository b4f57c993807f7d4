"""Jobs of the real programs, with driver.c as the worker.

TEST_RDMA=PROVIDER puts every job's lanes on that provider of libfabric, and TEST_UNPRIVILEGED=1
runs its programs as an ordinary user who may lock 8 MiB.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import queue
import re
import secrets
import signal
import socket
import subprocess
import threading

import numpy as np
import pytest
import reference
from facts import check_names
from lab.resets import reset_connections
from operations import Call, Operations, by_rank
from processes import DEADLINE_SECONDS, Process, Processes, wait_until

# Longer than the tests' deadline, so that no timeout can hide a hang.
PATIENT = {"BPSR_JOIN_TIMEOUT": 150, "BPSR_PEER_TIMEOUT": 150}
SANITIZER_REPORT = re.compile(r"Sanitizer|runtime error:")
CODES = {"type": list(reference.TYPES), "rule": list(reference.RULES)}
RDMA = os.environ.get("TEST_RDMA")
# Tells our descriptors from the sockets of libfabric's providers, which stay open across an exec.
OWN_FLAGS = os.O_CLOEXEC if RDMA else 0
UNPRIVILEGED = os.environ.get("TEST_UNPRIVILEGED") == "1"
NOBODY = 65534


def over_rdma(build, provider):
    """The variables for "tcp", for "verbs", which is found unasked, or for "double"."""
    is_double = provider == "double"
    folders = [build / "t/fabric/.libs"] * is_double + [os.environ.get("LD_LIBRARY_PATH")]
    return {
        "DMLC_ENABLE_RDMA": 1,
        "FI_PROVIDER": None if provider in ("verbs", "double") else provider,
        "FABRIC_DOUBLE": 1 if is_double else None,
        "LD_LIBRARY_PATH": ":".join(str(folder) for folder in folders if folder) or None,
    }


def without_privilege():
    """A prefix for commands."""
    limit = ["prlimit", f"--memlock={8 << 20}"]
    user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return limit + user if os.geteuid() == 0 else limit


@dataclasses.dataclass
class Reply:
    """A status, without its BPSR_ or BPSR_ERR_, and the rest of what the driver said."""

    status: str
    error: str
    facts: dict
    call: Call | None = None
    output: np.ndarray | None = None

    def check(self):
        """Asserts success, and for a call the expected bits."""
        assert self.status == "OK", f"{self.status}: {self.error}"
        if self.call is not None and self.call.expected is not None:
            bits = f"u{self.output.itemsize}"
            wrong = np.flatnonzero(self.output.view(bits) != self.call.expected.view(bits))
            assert wrong.size == 0, (
                f"{self.call.verb} {self.call.fields}: {wrong.size} elements are wrong, from "
                f"{wrong[0]}: {self.output[wrong[0]]} for {self.call.expected[wrong[0]]}"
            )

    def check_failed(self, status, *patterns):
        assert self.status == status, f"{self.status}: {self.error}"
        check_names(self.error, *patterns)


class Node(Process):
    """A process that must not crash, and what /proc shows of it."""

    def exit_status(self):
        """A worker returns from main, once it has obeyed all that it was sent."""
        self.end_input()
        wait_until(lambda: self.process.poll() is not None, f"{self.name} to exit")
        self.check_unharmed()
        return self.process.returncode

    def check_failed(self, *patterns):
        """Asserts that a daemon exits with a failure, and with a last word that gives the cause."""
        assert self.exit_status() != 0, f"{self.name} exited as if all were well"
        check_names(self.said().partition("fatal: ")[2], *patterns)

    def check_unharmed(self):
        assert not SANITIZER_REPORT.search(self.said()), f"{self.name}: {self.said()}"
        status = self.process.poll() or 0
        assert status >= 0 or self.killed, f"{self.name} died of {signal.Signals(-status).name}"

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def reset_connections(self):
        """Aborts its TCP connections, so that both ends meet a reset. Gives how many."""
        try:
            return reset_connections(self.pid)
        except OSError as error:
            pytest.skip(f"needs pidfd_getfd, to reach another process's sockets: {error}")

    def descriptors(self, with_flags=0):
        links = []
        for path in pathlib.Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if with_flags:
                    facts = (path.parent.with_name("fdinfo") / path.name).read_text()
                    if with_flags & ~int(re.search(r"flags:\s*(\d+)", facts)[1], 8):
                        continue
                links.append(os.readlink(path))
        return links

    def memory(self, field):
        """The bytes in a line of its /proc status, such as VmRSS."""
        status = pathlib.Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024

    def catches(self, number):
        status = pathlib.Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"SigCgt:\s*(\w+)", status)[1], 16) >> (number - 1) & 1

    def warnings(self):
        return [line for line in self.said().splitlines() if "warning: " in line]

    def tcp_sockets(self, with_flags=0):
        """(local host, local port, whether it listens) for each."""
        own = self.descriptors(with_flags)
        found = []
        for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
            path = pathlib.Path(f"/proc/{self.pid}/net/{table}")
            for row in map(str.split, path.read_text().splitlines()[1:] if path.exists() else []):
                if f"socket:[{row[9]}]" in own:
                    words, port = row[1].split(":")
                    host = np.frombuffer(bytes.fromhex(words), ">u4").astype("=u4").tobytes()
                    found.append((socket.inet_ntop(family, host), int(port, 16), row[3] == "0A"))
        return found

    def listening(self):
        sockets = self.tcp_sockets(with_flags=OWN_FLAGS)
        return sorted({(host, port) for host, port, listens in sockets if listens})


class Worker(Node):
    """A driver. init, start and shutdown only send; the other methods wait for replies."""

    def __init__(self, name, command, environment, folder):
        super().__init__(name, command, environment, folder, stdout=subprocess.PIPE, text=True)
        self.facts = {}
        self._files = (folder / f"{name}-{number}.tensor" for number in itertools.count())
        self._calls = []
        self._unreported = 0
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put("")

    def send(self, verb, *extra, **fields):
        words = [f"{k}={int(v) if isinstance(v, bool) else v}" for k, v in fields.items()]
        self.process.stdin.write("\t".join(map(str, [verb, *words, *extra])) + "\n")
        self.process.stdin.flush()

    def reply(self, verb):
        try:
            line = self._lines.get(timeout=DEADLINE_SECONDS)
        except queue.Empty:
            line = None
        assert line is not None, f"{self.name} hangs in {verb}"
        assert line, f"{self.name} exited with {self.exit_status()} in {verb}"
        facts = json.loads(line)
        assert facts.pop("verb") == verb
        return Reply(re.sub("BPSR_(ERR_)?", "", facts.pop("status")), facts.pop("error"), facts)

    def init(self, settings=None, **config):
        self.send("init", *(f"setting={k}={v}" for k, v in (settings or {}).items()), **config)

    def joined(self):
        reply = self.reply("init")
        self.facts = reply.facts
        return reply

    def prepare(self, calls):
        """Has the calls' buffers filled, for the next start."""
        if self._unreported == 0:
            self._calls = []
        for call in calls:
            words = {k: CODES[k].index(v) + 1 if k in CODES else v for k, v in call.fields.items()}
            path = next(self._files)
            if call.values is not None:
                call.values.tofile(path)
                path.chmod(0o666)
                words |= {"in": path.name, "out": path.name}
            self._calls.append((call, path))
            self.send(call.verb, **words)
        self._unreported += len(calls)

    def start(self, calls, **fields):
        """Has the calls made back to back; started waits until they have been."""
        self.prepare(calls)
        self.send("start", **fields)

    def started(self):
        self.reply("start")

    def results(self, count=None):
        """Waits for so many calls, or for all."""
        count = self._unreported if count is None else count
        self._unreported -= count
        self.send("wait", count=count)
        replies = [self.reply("wait") for _ in range(count)]
        for reply in replies:
            reply.call, path = self._calls[reply.facts["index"]]
            assert not reply.facts["damage"], f"{reply.call.fields}: {reply.facts['damage']}"
            if reply.call.values is not None and reply.status == "OK":
                reply.output = np.fromfile(path, reply.call.values.dtype)
            path.unlink(missing_ok=True)
        return replies

    def get_state(self, name):
        """Compression's, as bytes."""
        path = next(self._files)
        self.send("get_state", name=name, path=path.name)
        self.reply("get_state").check()
        return path.read_bytes() if path.exists() else b""

    def set_state(self, name, state):
        path = next(self._files)
        path.write_bytes(state)
        self.send("set_state", name=name, path=path.name, bytes=len(state))
        return self.reply("set_state")

    def free_state(self, name):
        self.send("free_state", name=name)
        return self.reply("free_state")

    def shutdown(self):
        self.send("shutdown")

    def close(self):
        self.kill()
        self._reader.join()
        super().close()


class Job(Processes):
    """The processes of one job, in a folder of their own.

    start brings up a whole job. For the rest there are add_scheduler, add_server and add_worker,
    whose environment is settings and then their own variables, where None unsets.
    """

    def __init__(self, build, folder):
        super().__init__(folder, bare=True)
        self.build = build
        self.settings = PATIENT | {
            "BPSR_COUNTERS_DIR": folder,
            "BPSR_JOB_ID": secrets.token_hex(8),
            "XDG_CONFIG_HOME": folder / "config",
            # Measured shares would follow the load on this machine.
            "BPSR_SERVER_SHARE": 100,
        }
        if RDMA:
            self.settings |= over_rdma(build, RDMA)
        self.unprivileged = UNPRIVILEGED
        self.scheduler = None
        self.servers = []
        self.workers = []
        self.make = None
        self._closed = False

    # ---- Starting ----

    def _add(self, kind, role, program, prefix, variables):
        path = self.build / program
        if not path.exists():
            pytest.fail(f"{path} is missing; make it, or set TEST_BUILD_DIR")
        if self.unprivileged:
            prefix = [*prefix, *without_privilege()]
            self.folder.chmod(0o777)
            given = self.settings | variables
            if str(given.get("BPSR_COUNTERS_DIR")) == str(self.folder):
                variables["BPSR_COUNTERS_DIR"] = "."  # The folders above it are closed.
            if str(given.get("XDG_CONFIG_HOME")) == str(self.folder / "config"):
                variables["XDG_CONFIG_HOME"] = "/proc/self/cwd/config"
        return self.spawn(*prefix, path, env=variables, role=role, kind=kind)

    def add_scheduler(self, prefix=(), **variables):
        self.scheduler = self._add(Node, "scheduler", "bpsr-sched", prefix, variables)
        return self.scheduler

    def add_server(self, prefix=(), **variables):
        self.servers.append(self._add(Node, "server", "bpsr-server", prefix, variables))
        return self.servers[-1]

    def add_trainer(self, prefix=(), **variables):
        """trainer.c, which runs by itself."""
        return self._add(Node, "trainer", "t/system/trainer", prefix, variables)

    def add_worker(self, prefix=(), config=None, **variables):
        """It calls bpsr_init at once, with config's fields if there are any."""
        worker = self._add(Worker, "worker", "t/system/driver", prefix, variables)
        self.workers.append(worker)
        worker.init(**(config or {}))
        return worker

    def assemble(self, machines=None):
        """Waits for the workers to join, and sorts them by rank.

        machines gives the machine that each rank should be on; by default, one of its own.
        """
        for worker in self.workers:
            worker.joined().check()
        self.workers.sort(key=lambda worker: worker.facts["rank"])
        machines = list(machines or range(len(self.workers)))
        assert self.facts("rank") == list(range(len(machines)))
        assert set(self.facts("size")) == {len(machines)}
        assert set(self.facts("machines")) == {len(set(machines))}
        assert self.facts("local_size") == [machines.count(own) for own in machines]
        assert self.facts("local_rank") == [machines[:i].count(m) for i, m in enumerate(machines)]
        self.make = Operations(machines)

    def start(self, ranks, servers=0, embedded=False, prefix=(), **settings):
        """ranks is a number of one-rank machines, or a list of each rank's machine.

        With embedded, rank 0 hosts the scheduler.
        """
        machines = list(range(ranks)) if isinstance(ranks, int) else ranks
        self.settings |= settings
        if embedded:
            self.settings |= {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": self.reserve_port()}
        else:
            self.use_scheduler(len(set(machines)), servers)
            self.settings["BYTEPS_FORCE_DISTRIBUTED"] = 1
            self.add_scheduler(prefix)
        for _ in range(servers):
            self.add_server(prefix)
        for rank, machine in enumerate(machines):
            self.add_worker(prefix, RANK=rank, WORLD_SIZE=len(machines), DMLC_WORKER_ID=machine)
        self.assemble(machines)

    # ---- Running ----

    def facts(self, name):
        """What bpsr_init gave each worker."""
        return [worker.facts[name] for worker in self.workers]

    def submit(self, calls_by_rank, **fields):
        for worker, calls in zip(self.workers, calls_by_rank, strict=True):
            worker.start(calls, **fields)
        for worker in self.workers:
            worker.started()

    def run(self, calls_by_rank, **fields):
        """Each rank's replies."""
        self.submit(calls_by_rank, **fields)
        return [worker.results() for worker in self.workers]

    def check_results(self):
        for worker in self.workers:
            for reply in worker.results():
                reply.check()

    def check(self, *operations, **fields):
        """Runs the operations, all at once, and asserts that every result is right."""
        self.submit(by_rank(operations), **fields)
        self.check_results()

    def check_it_works(self):
        """Runs a little of everything, and ends the job."""
        last = len(self.workers) - 1
        make = self.make
        self.check(make.push_pull(50_001), make.broadcast(20_001, last), make.barrier())
        self.finish()

    # ---- Ending ----

    @property
    def daemons(self):
        return [node for node in self.nodes if not isinstance(node, Worker)]

    @property
    def machines(self):
        return self.workers[0].facts.get("machines", 0)

    def shut_down(self, workers=None):
        """What bpsr_shutdown gave each worker. They have then exited."""
        workers = self.workers if workers is None else workers
        for worker in workers:
            worker.shutdown()
        replies = [worker.reply("shutdown") for worker in workers]
        assert [worker.exit_status() for worker in workers] == [0] * len(workers)
        return replies

    def finish(self):
        """Ends the job, and asserts that all end well and that no server was left with a slot."""
        for reply in self.shut_down():
            reply.check()
        for node in filter(None, [self.scheduler, *self.servers]):
            assert node.exit_status() == 0, node.name
        assert self.total("*", "slots_abandoned") == 0
        if self.settings.get("DMLC_ENABLE_RDMA") == 1 and self.machines > 1:
            assert self.total("*", "rdma_bytes") > 0 or not self.cores("*", "rdma_bytes")

    def cores(self, node, counter):
        """A counter of each core of the nodes that match, such as "rank-0" or "server-*"."""
        files = sorted(self.folder.glob(f"{node}.json"))
        return [core[counter] for path in files for core in json.loads(path.read_text())["cores"]]

    def total(self, node, counter):
        values = self.cores(node, counter)
        assert values or self.settings.get("BPSR_COUNTERS_DIR") is None, f"no counters of {node}"
        return sum(values)

    def close(self):
        """Fails if a process crashed, or a sanitizer reported."""
        if self._closed:
            return
        self._closed = True
        super().close()
        for path in self.folder.glob("*.tensor"):
            path.unlink()
        for node in self.nodes:
            node.check_unharmed()


@contextlib.contextmanager
def dialed_by_a_worker(job):
    """The connection of a worker that takes this process for its scheduler."""
    with socket.create_server(("127.0.0.1", 0)) as service:
        service.settimeout(DEADLINE_SECONDS)
        job.use_scheduler(machines=2, servers=0, port=service.getsockname()[1])
        job.add_worker(DMLC_WORKER_ID=0)
        with service.accept()[0] as connection:
            connection.settimeout(DEADLINE_SECONDS)
            yield connection
