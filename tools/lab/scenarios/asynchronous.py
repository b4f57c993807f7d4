"""The scenario of asynchronous training: what one slow rank costs the others."""

import dataclasses
import statistics

from lab.job import run_job
from lab.lab import Lab
from lab.peers.gloo import torch_variables
from lab.processes import JobError
from lab.scenario import Figure, Outcome, Scenario, Setup, show_seconds

WORKERS = SERVERS = 4
SLOW_RANK, SLOWDOWN = 3, 5
GOAL_PERCENT = 85


def straggler(setup: Setup) -> Outcome:
    """A rank's own pace is the one that it has in the same job while no rank is slow."""
    plan = setup.plan(WORKERS, SERVERS, *setup.rounds, BYTEPS_ENABLE_ASYNC="1", **torch_variables())
    plan = dataclasses.replace(plan, script=(setup.python, "-m", "lab.ranks.asynchronous"))
    with Lab(WORKERS + SERVERS, setup.rate) as lab, run_job(plan, lab) as job:
        bench = job.finish()
    if not bench["is_same"]:
        raise JobError("the ranks ended with different weights")
    own = bench["step_seconds"]["even"]
    figures = []
    for run, target in (("asynchronous", 80), ("synchronous", None)):
        seconds = bench["step_seconds"][run]
        worst = max(set(range(WORKERS)) - {SLOW_RANK}, key=lambda rank: seconds[rank] / own[rank])
        detail = f"steps of {show_seconds(seconds[worst])}, against {show_seconds(own[worst])}"
        pace = 100 * own[worst] / seconds[worst]
        figures.append(Figure(f"others' pace, {run}", pace, ">=", target, "%", detail))
    slowdown = bench["step_seconds"]["asynchronous"][SLOW_RANK] / statistics.mean(own)
    figures.append(Figure("the slow rank's steps", slowdown, ">=", 0.95 * SLOWDOWN, "x"))
    figures.append(Figure("accuracy", bench["accuracy"], ">=", GOAL_PERCENT, "%"))
    return Outcome(figures, bench)


ASYNCHRONOUS_SCENARIOS = {
    "straggler": Scenario(
        "asynchronous training on Fashion-MNIST, on 4+4, with one rank 5 times slower",
        straggler,
        iterations=1200,
        warm_up=10,
        packages=("dataset-fashion-mnist",),
    ),
}
