"""Times a peer at its best, once for all the scenarios and back ends that ask the same of it."""

import dataclasses
import statistics
from collections.abc import Hashable

from lab.peers import gloo, mpi
from lab.peers.tunings import Tuning, tunings_to_try
from lab.processes import JobError, Processes
from lab.scenario import BARE_LOOP, GLOO, OPEN_MPI, Setup, Timing
from lab.work import Cluster, Work

RUNNERS = {GLOO: gloo.run, OPEN_MPI: mpi.run, BARE_LOOP: mpi.run_bare_loop}

_measured: dict[Hashable, Timing | JobError] = {}


def _time(peer: str, setup: Setup, cluster: Cluster, work: Work, tuning: Tuning) -> Timing:
    with cluster.lab() as lab, Processes(lab, setup.timeout_seconds) as job:
        if tuning.reno:
            lab.set_congestion("reno")
        flags = [f"--op={work.operation}", f"--counts={work.write_counts(job.folder)}"]
        flags += [*setup.rounds, *["--series"] * work.series, *["--packed"] * tuning.packed]
        document = RUNNERS[peer](job, setup, cluster, flags, tuning.parameters)
    seconds = document["seconds"]
    return Timing(statistics.median(seconds), seconds, document["version"], str(tuning))


def _time_best(peer: str, setup: Setup, cluster: Cluster, work: Work, kind: str) -> Timing:
    tunings = tunings_to_try(peer, kind, setup.search)
    timings = [_time(peer, setup, cluster, work, tuning) for tuning in tunings]
    best = min(timings, key=lambda timing: timing.median_seconds)
    return dataclasses.replace(best, tried={t.settings: t.median_seconds for t in timings})


def time_peer(peer: str, setup: Setup, cluster: Cluster, work: Work, kind: str) -> Timing:
    """kind is a key of tunings.TUNINGS. Raises JobError, also for a wrong element."""
    # A peer has no use for servers.
    cluster = dataclasses.replace(cluster, servers=0)
    key = peer, cluster, work, kind, setup.rounds
    if key not in _measured:
        try:
            _measured[key] = _time_best(peer, setup, cluster, work, kind)
        except JobError as error:
            _measured[key] = error
    result = _measured[key]
    if isinstance(result, JobError):
        raise result
    return result
