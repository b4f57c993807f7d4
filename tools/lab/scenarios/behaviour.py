"""The scenarios that show how bpsr behaves: priorities, disorder, a late rank and idleness."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from lab.job import run_job
from lab.lab import Lab
from lab.scenario import Figure, Outcome, Scenario, Setup
from lab.work import MIB


def _run_on_lab(setup: Setup, workload: str) -> dict[str, Any]:
    flags = (f"--workload={workload}", f"--size={setup.size}", "--in-place", *setup.rounds)
    with Lab(8, setup.rate) as lab, run_job(setup.plan(4, 4, *flags), lab) as job:
        return job.finish()


def priority(setup: Setup) -> Outcome:
    """How soon a small tensor of higher priority overtakes a large one."""
    bench = _run_on_lab(setup, "priority")
    large, urgent = (row["median_seconds"] for row in bench["results"])
    detail = f"urgent {urgent:.4f} s, large {large:.4f} s"
    figure = Figure("urgent time / large time", 100 * urgent / large, "<=", 5, "%", detail)
    return Outcome([figure], bench)


def shuffle(setup: Setup) -> Outcome:
    """What it costs when the ranks agree on neither order nor priorities."""
    bench = _run_on_lab(setup, "shuffle")
    in_order, shuffled = (row["median_seconds"] for row in bench["results"])
    detail = f"shuffled {shuffled:.4f} s, in order {in_order:.4f} s"
    figure = Figure("share of in-order speed", 100 * in_order / shuffled, ">=", 80, "%", detail)
    return Outcome([figure], bench)


def late(setup: Setup, settings: Mapping[str, str]) -> Outcome:
    """The memory that a late worker costs the server and the workers."""
    flags = ("--workload=late", f"--size={setup.late_size}", f"--delay={setup.late_seconds:f}")
    with run_job(setup.plan(2, 1, *flags, **settings)) as job:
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
    with run_job(setup.plan(2, 1, "--workload=idle", f"--size={setup.size}", idle_time)) as job:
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


BEHAVIOUR_SCENARIOS = {
    "priority": Scenario("on 4+4, 256 KiB of higher priority follow 100 ms later", priority),
    "shuffle": Scenario("on 4+4, 200 tensors in each rank's own order and priorities", shuffle),
    "late-server": Scenario(
        "on loopback, one of 2 workers is late, and 1 server sums everything",
        partial(late, settings={"BPSR_EMBED_SERVER": "0"}),
        rate=None,
    ),
    "late": Scenario(
        "the same, with the workers summing their share", partial(late, settings={}), rate=None
    ),
    "idle": Scenario("on loopback, 2 workers and 1 server do nothing", idle, rate=None),
}
