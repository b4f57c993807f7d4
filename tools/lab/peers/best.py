"""Times a peer at its best, once for all the scenarios and back ends that ask the same of it."""

import dataclasses
import statistics
from collections.abc import Callable, Hashable, Mapping

from lab.peers import gloo, mpi
from lab.peers.tunings import Tuning, tunings_to_try
from lab.processes import JobError, Processes
from lab.scenario import BARE_LOOP, GLOO, OPEN_MPI, Setup, Timing
from lab.work import Cluster, Work

RUNNERS = {GLOO: gloo.run, OPEN_MPI: mpi.run, BARE_LOOP: mpi.run_bare_loop}
TURNS = 5

_measured: dict[Hashable, Timing | JobError] = {}


def time_tuned(peer: str, setup: Setup, cluster: Cluster, work: Work, tuning: Tuning) -> Timing:
    """A fresh run. Raises JobError."""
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
    timings = [time_tuned(peer, setup, cluster, work, tuning) for tuning in tunings]
    best = min(timings, key=lambda timing: timing.median_seconds)
    return dataclasses.replace(best, tried={t.settings: t.median_seconds for t in timings})


def best_tuning(peer: str, setup: Setup, cluster: Cluster, work: Work, kind: str) -> Tuning:
    tunings = tunings_to_try(peer, kind, setup.search)
    if len(tunings) == 1:
        return tunings[0]
    fastest = time_peer(peer, setup, cluster, work, kind).settings
    return next(tuning for tuning in tunings if str(tuning) == fastest)


def in_turns(runs: Mapping[str, Callable[[], Timing]]) -> dict[str, Timing]:
    """Each one's median run. Where the processor sets the pace, a virtual machine's speed changes
    from second to second with where its cores are put, so no one run compares with another."""
    turns = [{name: run() for name, run in runs.items()} for _ in range(TURNS)]
    return {
        name: sorted((turn[name] for turn in turns), key=lambda t: t.median_seconds)[TURNS // 2]
        for name in runs
    }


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
