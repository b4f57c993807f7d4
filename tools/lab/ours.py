"""Times bpsr on a piece of work."""

import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.job import run_job
from lab.scenario import Setup, Timing
from lab.work import BLOCK_OPERATIONS, ELEMENT_BYTES, Cluster, Work


@dataclass(frozen=True)
class Measurement:
    """One job's times and costs. The costs are those of one iteration."""

    timing: Timing
    bench: dict[str, Any]
    sent_bytes: list[float]
    """On each worker machine's link."""
    server_cpu_seconds: list[float]


def _flags(work: Work, folder: Path) -> list[str]:
    size = f"--size={work.counts[0] * ELEMENT_BYTES}"
    if work.series:
        return ["--workload=latency", size, f"--tensors={len(work.counts)}", "--in-place"]
    if len(work.counts) > 1:
        return ["--workload=list", f"--list={work.write_counts(folder)}", "--in-place"]
    if work.operation in BLOCK_OPERATIONS:
        return [f"--op={work.operation}", size]
    return [f"--op={work.operation}", size, "--in-place"]


def measure(setup: Setup, cluster: Cluster, work: Work, **settings: str) -> Measurement:
    """Raises JobError, also for a wrong element."""
    with tempfile.TemporaryDirectory(prefix="bpsr-work-") as folder, cluster.lab() as lab:
        flags = (*_flags(work, Path(folder)), *setup.rounds)
        plan = setup.plan(cluster.machines, cluster.servers, *flags, **settings)
        with run_job(dataclasses.replace(plan, ranks_each=cluster.ranks_each), lab) as job:
            bench = job.finish()
        sent = [lab.sent_bytes(host) for host in range(cluster.machines)]
    (row,) = bench["results"]
    rounds = setup.warm_up + setup.iterations
    return Measurement(
        Timing(row["median_seconds"], row["seconds"], bench["version"]),
        bench,
        [each / rounds for each in sent],
        [server.total_cpu_seconds / rounds for server in job.with_role("server")],
    )


def time(setup: Setup, cluster: Cluster, work: Work, **settings: str) -> Timing:
    return measure(setup, cluster, work, **settings).timing
