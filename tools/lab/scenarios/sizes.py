"""One machine's sums, from a few bytes to many, against every peer at each size."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping
from functools import partial

from lab import ours
from lab.job import run_job
from lab.peers.best import best_tuning, in_turns, time_peer, time_tuned
from lab.peers.gloo import torch_variables
from lab.scenario import (
    BARE_LOOP,
    BASELINE,
    GLOO,
    IDLE_BACKEND,
    OPEN_MPI,
    Figure,
    Outcome,
    Scenario,
    Setup,
    Timing,
    show_seconds,
)
from lab.work import ELEMENT_BYTES, KIB, MIB, Cluster, Work, show_bytes

SIZES = (8, 256, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB)
MOST_SMALL_BYTES = 64 * KIB
SERIES_BYTES = 8 * MIB
MOST_CALLS = 1000
MOST_SLOW_CALLS = 32  # Gloo may take milliseconds for each.


def _series(size: int, most_calls: int = MOST_CALLS) -> Work:
    calls = max(1, min(SERIES_BYTES // size, most_calls))
    return Work((size // ELEMENT_BYTES,) * calls, series=True)


def _time_all(setup: Setup, cluster: Cluster, size: int) -> dict[str, Timing]:
    work = _series(size)
    runs = {"bpsr": partial(ours.time, setup, cluster, work)}
    if setup.baseline is not None:
        earlier = dataclasses.replace(setup, build=setup.baseline)
        runs[BASELINE] = partial(ours.time, earlier, cluster, work)
    rivals = [OPEN_MPI, BARE_LOOP] if cluster.ranks == 2 else [OPEN_MPI]
    for peer in rivals if OPEN_MPI in setup.peers else []:
        tuning = best_tuning(peer, setup, cluster, work, "sizes")
        runs[peer] = partial(time_tuned, peer, setup, cluster, work, tuning)
    timings = in_turns(runs)
    if GLOO in setup.peers:
        timings[GLOO] = time_peer(GLOO, setup, cluster, _series(size, MOST_SLOW_CALLS), "sizes")
    return timings


def _least_speed(ranks: int, size: int, peer: str) -> float | None:
    if ranks > 2:
        return 1 if peer in (OPEN_MPI, BASELINE) else None
    if size <= MOST_SMALL_BYTES:
        return 2 if peer == OPEN_MPI else None
    return {OPEN_MPI: 1, BARE_LOOP: 1 / 1.25}.get(peer)


def _figures(ranks: int, size: int, timings: Mapping[str, Timing]) -> Iterator[Figure]:
    own = timings["bpsr"].median_seconds
    yield Figure(f"time of {show_bytes(size)}", 1e6 * own, "<=", None, "us")
    for peer, theirs in timings.items():
        if peer != "bpsr":
            speed, least = theirs.median_seconds / own, _least_speed(ranks, size, peer)
            detail = f"{show_seconds(theirs.median_seconds)}; {theirs.settings}".removesuffix("; ")
            yield Figure(f"  speed against {peer}", speed, ">=", least, "x", detail)


def run(setup: Setup, ranks: int) -> Outcome:
    cluster = Cluster(1, ranks_each=ranks)
    by_size = {size: _time_all(setup, cluster, size) for size in SIZES if size <= setup.size}
    figures = [each for size, timings in by_size.items() for each in _figures(ranks, size, timings)]
    seconds = {
        library: [[size, timings[library].median_seconds] for size, timings in by_size.items()]
        for library in by_size[SIZES[0]]
    }
    return Outcome(figures, {"seconds_by_size": seconds})


def _time_torch(setup: Setup, ranks: int) -> dict[str, float]:
    counts = _series(setup.size, 100).counts
    flags = f"--elements={counts[0]}", f"--calls={len(counts)}", *setup.rounds
    plan = setup.plan(1, 0, *flags, **torch_variables())
    script = setup.python, "-m", "lab.ranks.calls"
    plan = dataclasses.replace(plan, ranks_each=ranks, script=script)
    with Cluster(1).lab() as lab, run_job(plan, lab) as job:
        return {name: statistics.median(each) for name, each in job.finish()["seconds"].items()}


def run_torch(setup: Setup, ranks: int, other: str, most: float) -> Outcome:
    """What it costs to call through torch, against IDLE_BACKEND or C."""
    seconds = _time_torch(setup, ranks)
    if other not in seconds:
        cluster = Cluster(1, ranks_each=ranks)
        seconds[other] = ours.time(setup, cluster, _series(setup.size)).median_seconds
    own = seconds["bpsr"]
    figures = [
        Figure("time", 1e6 * own, "<=", None, "us"),
        Figure(
            f"time / {other}'s", own / seconds[other], "<=", most, "x", show_seconds(seconds[other])
        ),
        Figure(
            f"speed against {GLOO}",
            seconds[GLOO] / own,
            ">=",
            None,
            "x",
            show_seconds(seconds[GLOO]),
        ),
    ]
    return Outcome(figures, {"seconds": seconds})


TORCH_SCENARIOS = {
    "torch-2": Scenario(
        "one machine, 2 ranks through torch, 4 KiB",
        partial(run_torch, ranks=2, other=IDLE_BACKEND, most=3),
        rate=None,
        size=4 * KIB,
        iterations=21,
        warm_up=3,
    ),
    "torch-4": Scenario(
        "one machine, 4 ranks through torch, 64 MiB",
        partial(run_torch, ranks=4, other="C", most=1.15),
        rate=None,
        iterations=21,
        warm_up=3,
    ),
}

SIZE_SCENARIOS = {
    f"local-{ranks}": Scenario(
        f"one machine, {ranks} ranks, 8 B to 64 MiB",
        partial(run, ranks=ranks),
        rate=None,
        iterations=21,
        warm_up=3,
        peers=(GLOO, OPEN_MPI),
    )
    for ranks in (2, 4)
}
