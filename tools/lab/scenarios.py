"""What tools/benchmark measures, and the target that each figure is held to."""

import operator
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lab.job import Job, Plan
from lab.lab import Lab, bits_per_second

MIB = 1 << 20
TCP_PAYLOAD_SHARE = 1448 / 1514
LAB_WORKERS = 4
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<=": operator.le,
    "<": operator.lt,
}


@dataclass(frozen=True)
class Setup:
    """What the user chose. Sizes are as bpsr-bench reads them."""

    build: Path
    python: str
    settings: Mapping[str, str]
    rate: str
    size: str
    iterations: int
    warm_up: int
    late_size: str
    late_seconds: float
    idle_seconds: float
    timeout_seconds: float

    def plan(self, workers: int, servers: int, *flags: str, **settings: str) -> Plan:
        """A job with the user's settings, and these on top."""
        merged = {**self.settings, **settings}
        return Plan(self.build, workers, servers, flags, merged, self.timeout_seconds)


@dataclass(frozen=True)
class Figure:
    """A measurement and its target."""

    measure: str
    value: float
    comparison: str
    target: float
    unit: str
    detail: str = ""

    @property
    def holds(self) -> bool:
        return COMPARISONS[self.comparison](self.value, self.target)


@dataclass(frozen=True)
class Outcome:
    """A scenario's figures, with the document that worker 0 printed."""

    figures: list[Figure]
    bench: dict[str, Any] = field(default_factory=dict)


def limit_seconds(workers: int, servers: int, size_bytes: int, rate: str) -> float:
    """The time of a sum that keeps every link equally busy."""
    n, k = workers, min(servers, workers)
    link_bytes_per_second = bits_per_second(rate) / 8 * TCP_PAYLOAD_SHARE
    return 2 * n * (n - 1) * size_bytes / ((n * n + k * n - 2 * k) * link_bytes_per_second)


def _run_on_lab(setup: Setup, servers: int, workload: str) -> dict[str, Any]:
    plan = setup.plan(
        LAB_WORKERS,
        servers,
        f"--workload={workload}",
        f"--size={setup.size}",
        f"--iterations={setup.iterations}",
        f"--warm-up={setup.warm_up}",
        "--in-place",
    )
    with Lab(LAB_WORKERS + servers, setup.rate) as lab, Job(plan, lab) as job:
        return job.finish()


def throughput(setup: Setup, servers: int) -> Outcome:
    """One tensor's speed, as a share of what the links allow."""
    bench = _run_on_lab(setup, servers, "sweep")
    (row,) = bench["results"]
    median, times = row["median_seconds"], row["seconds"]
    limit = limit_seconds(LAB_WORKERS, servers, row["bytes"], setup.rate)
    detail = f"{median:.4f} s ({min(times):.4f} to {max(times):.4f}), limit {limit:.4f} s"
    figure = Figure("share of the limit", 100 * limit / median, ">=", 95, "%", detail)
    return Outcome([figure], bench)


def priority(setup: Setup) -> Outcome:
    """How soon a small tensor of higher priority overtakes a large one."""
    bench = _run_on_lab(setup, LAB_WORKERS, "priority")
    large, urgent = (row["median_seconds"] for row in bench["results"])
    detail = f"urgent {urgent:.4f} s, large {large:.4f} s"
    figure = Figure("urgent time / large time", 100 * urgent / large, "<=", 5, "%", detail)
    return Outcome([figure], bench)


def shuffle(setup: Setup) -> Outcome:
    """What it costs when the ranks agree on neither order nor priorities."""
    bench = _run_on_lab(setup, LAB_WORKERS, "shuffle")
    in_order, shuffled = (row["median_seconds"] for row in bench["results"])
    detail = f"shuffled {shuffled:.4f} s, in order {in_order:.4f} s"
    figure = Figure("share of in-order speed", 100 * in_order / shuffled, ">=", 80, "%", detail)
    return Outcome([figure], bench)


def late(setup: Setup, settings: Mapping[str, str]) -> Outcome:
    """The memory that a late worker costs the server and the workers."""
    flags = ("--workload=late", f"--size={setup.late_size}", f"--delay={setup.late_seconds:f}")
    with Job(setup.plan(2, 1, *flags, **settings)) as job:
        bench = job.finish(watch_memory=True)
    (row,) = bench["results"]
    server = job.with_role("server")[0].peak_resident_bytes / MIB
    workers = [(peak - row["bytes"]) / MIB for peak in row["peak_resident_bytes"]]
    took = f"{row['bytes'] / MIB:g} MiB summed in {row['median_seconds']:.2f} s"
    each = f"punctual {workers[0]:.1f} MiB, late {workers[1]:.1f} MiB"
    figures = [
        Figure("server's peak memory", server, "<", 256, "MiB", took),
        Figure("worker's peak beyond tensor", max(workers), "<=", 128, "MiB", each),
    ]
    return Outcome(figures, bench)


def idle(setup: Setup) -> Outcome:
    """The processor time that each role uses while the job does nothing."""
    # The margin keeps the job's end out of the time that is watched.
    idle_time = f"--idle-time={setup.idle_seconds + 1:f}"
    with Job(setup.plan(2, 1, "--workload=idle", f"--size={setup.size}", idle_time)) as job:
        job.wait_until(lambda: "idle for" in job.with_role("worker")[0].said())
        start = time.monotonic()
        before = {node.name: node.cpu_seconds() for node in job.nodes}
        time.sleep(setup.idle_seconds)
        used = {node.name: node.cpu_seconds() - before[node.name] for node in job.nodes}
        watched = time.monotonic() - start
        bench = job.finish()
    figures = []
    for role in ("scheduler", "server", "worker"):
        most = max(used[node.name] for node in job.with_role(role))
        detail = f"{most * 1000:.2f} ms in {watched:.1f} s"
        figures.append(
            Figure(f"{role}'s share of a core", 100 * most / watched, "<", 1, "%", detail)
        )
    return Outcome(figures, bench)


@dataclass(frozen=True)
class Scenario:
    """An entry of the command's menu."""

    summary: str
    run: Callable[[Setup], Outcome]
    default_rate: str = "1gbit"


SCENARIOS = {
    "4+4": Scenario("4 workers and 4 servers sum one tensor", partial(throughput, servers=4)),
    "4+2": Scenario("the same with 2 servers", partial(throughput, servers=2)),
    "4+0": Scenario("the same with none", partial(throughput, servers=0)),
    "priority": Scenario("on 4+4, 256 KiB of higher priority follow 100 ms later", priority),
    "shuffle": Scenario("on 4+4, 200 tensors in each rank's own order and priorities", shuffle),
    "late-server": Scenario(
        "on loopback, one of 2 workers is late, and 1 server sums everything",
        partial(late, settings={"BPSR_EMBED_SERVER": "0"}),
    ),
    "late": Scenario("the same, with the workers summing their share", partial(late, settings={})),
    "idle": Scenario("on loopback, 2 workers and 1 server do nothing", idle),
}
