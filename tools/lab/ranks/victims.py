"""An elastic job of forked nodes, which kills workers at random and replaces each."""

import ctypes
import dataclasses
import multiprocessing
import os
import random
import select
import signal
import struct
import time
import zlib
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import bpsr
import bpsr.elastic
import torch
import torch._dynamo  # The first optimizer would import it, in every worker.

from lab.forks import PR_SET_PDEATHSIG
from lab.processes import free_port

WORKERS, SERVERS, MIN_SIZE = 4, 2, 2
LONGEST_STEP_SECONDS = 0.03
NEWS = struct.Struct("5qdqd")


class News(NamedTuple):
    """Of a step that a worker has finished. A pipe keeps so short a write whole."""

    pid: int
    generation: int
    step: int
    size: int
    servers: int
    time: float
    checksum: int
    """Of the weights, if it has committed; else -1."""
    score: float
    """Once it has finished; else -1."""


def tell(pipe: int, step: int, checksum: int = -1, score: float = -1) -> None:
    place = os.getpid(), bpsr.elastic.generation().number, step, bpsr.size()
    os.write(pipe, NEWS.pack(*place, bpsr.info().servers, time.monotonic(), checksum, score))


def checksum(model: torch.nn.Module) -> int:
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    return zlib.crc32(weights.detach().numpy().data)


def fork(function: Callable[[], object]) -> BaseProcess:
    def enter() -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        function()

    process = multiprocessing.get_context("fork").Process(target=enter, daemon=True)
    process.start()
    return process


@dataclasses.dataclass
class Node:
    role: str
    function: Callable[[], object]

    def start(self) -> None:
        self.process = fork(self.function)


class Job:
    def __init__(self, build: Path, work: Callable[[int, int], None]) -> None:
        """work takes its machine's number, and the pipe for tell."""

        def be_worker(machine: int) -> None:
            os.environ["DMLC_WORKER_ID"] = str(machine)
            work(machine, end)

        os.environ.update(
            DMLC_PS_ROOT_URI=f"127.0.0.1:{free_port()}",
            DMLC_NUM_WORKER=str(WORKERS),
            DMLC_NUM_SERVER=str(SERVERS),
            BPSR_MIN_SIZE=str(MIN_SIZE),
        )
        self._pipe, end = os.pipe()
        sched, server = (str(build / f"bpsr-{name}") for name in ("sched", "server"))
        self._scheduler = Node("scheduler", partial(os.execl, sched, sched))
        self.workers = [Node("worker", partial(be_worker, n)) for n in range(WORKERS)]
        self.servers = [Node("server", partial(os.execl, server, server)) for _ in range(SERVERS)]
        self.news: list[News] = []
        self._latest: dict[int | None, News] = {}
        for node in (self._scheduler, *self.workers, *self.servers):
            node.start()

    def latest(self, worker: Node) -> News:
        return self._latest.get(worker.process.pid, News(0, 0, 0, 0, 0, 0, -1, -1))

    def is_over(self) -> bool:
        return any(self.latest(worker).score >= 0 for worker in self.workers)

    def read(self, seconds: float = 1) -> None:
        if select.select([self._pipe], [], [], seconds)[0]:
            for fields in NEWS.iter_unpack(os.read(self._pipe, 1024 * NEWS.size)):
                self.news.append(News(*fields))
                self._latest[self.news[-1].pid] = self.news[-1]
        for node in (self._scheduler, *self.workers):
            if node.process.exitcode not in (None, 0, -signal.SIGKILL):
                raise SystemExit(f"a {node.role} failed")

    def await_full_strength(self, step: int) -> None:
        def is_ready(news: News) -> bool:
            return news.step >= step and (news.size, news.servers) == (WORKERS, SERVERS)

        while not self.is_over() and not all(map(is_ready, map(self.latest, self.workers))):
            self.read()

    def kill(self, victim: Node) -> float:
        """Gives the time until every other worker has finished a step without the victim."""
        self.read(0)
        before, first, start = self.latest(self.workers[0]), len(self.news), time.monotonic()
        victim.process.kill()
        waiting = {worker.process.pid for worker in self.workers if worker is not victim}
        while True:
            self.read()
            for news in self.news[first:]:
                if news.generation > before.generation or news.score >= 0:
                    waiting.discard(news.pid)
                if not waiting:
                    return news.time - start

    def finish(self) -> None:
        while any(worker.process.is_alive() for worker in self.workers):
            self.read(0.1)
        self.read(0)

    def run(self, count: int, steps: int) -> dict[str, Any]:
        """Spreads that many kills over the training's steps."""
        kills, start = [], time.monotonic()
        for number in range(count):
            step = int(0.9 * steps * (number + random.random()) / count)
            self.await_full_strength(step)
            if self.is_over():
                break
            time.sleep(random.uniform(0, LONGEST_STEP_SECONDS))
            victim = random.choice(self.workers)
            kills.append({"step": step, "seconds": self.kill(victim)})
            victim.start()
        self.finish()
        checksums: dict[tuple[int, int], set[int]] = {}
        for news in self.news:
            if news.checksum >= 0:
                checksums.setdefault((news.generation, news.step), set()).add(news.checksum)
        return {
            "torch": torch.__version__,
            "seconds": time.monotonic() - start,
            "kills": kills,
            "generations": max(news.generation for news in self.news),
            "commits": len(checksums),
            "unequal_commits": sum(len(values) > 1 for values in checksums.values()),
            "score": min(news.score for news in self.news if news.score >= 0),
        }
