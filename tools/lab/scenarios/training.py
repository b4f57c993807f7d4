"""The scenarios that train with PyTorch. Only their ranks import it."""

import dataclasses
import statistics
from functools import partial
from typing import Any

from lab.job import run_job
from lab.lab import Lab
from lab.peers.gloo import torch_variables
from lab.scenario import Figure, Outcome, Scenario, Setup

LAB_WORKERS = 4
RATE = "500mbit"
ITERATIONS = 7
TRAINING_MODULES = ("bpsr", "torch", "torchvision")
# The two runs sum in different orders, and each step compounds the rounding.
LOSS_TOLERANCE_PPM = 100


def _train(setup: Setup, module: str, servers: int) -> dict[str, Any]:
    plan = setup.plan(
        LAB_WORKERS,
        servers,
        *setup.rounds,
        **torch_variables(),
    )
    plan = dataclasses.replace(plan, script=(setup.python, "-m", module))
    with Lab(LAB_WORKERS + servers, setup.rate) as lab, run_job(plan, lab) as job:
        return job.finish()


def _steps_per_second(run: dict[str, Any]) -> float:
    seconds: list[float] = run["seconds"]
    return 1 / statistics.median(seconds)


def _compare(
    bench: dict[str, Any], ours: str, other: str, than: str, target: float
) -> list[Figure]:
    """The ratio of two runs' speeds, and the checks that they did the same work."""
    run, baseline = bench["runs"][ours], bench["runs"][other]
    speed, baseline_speed = _steps_per_second(run), _steps_per_second(baseline)
    speeds = f"{ours} {speed:.3f} steps/s, {other} {baseline_speed:.3f} steps/s"
    difference = 1e6 * abs(run["last_loss"] / baseline["last_loss"] - 1)
    losses = (
        f"from {run['first_loss']:.6f} to {run['last_loss']:.6f} and {baseline['last_loss']:.6f}"
    )
    moved = 100 * run["moved_bytes"] / run["gradient_bytes"]
    return [
        Figure(f"speed against {other}", speed / baseline_speed, than, target, "x", speeds),
        Figure("difference of the losses", difference, "<=", LOSS_TOLERANCE_PPM, "ppm", losses),
        Figure("bpsr's bytes / gradients'", moved, ">=", 100, "%"),
    ]


def ddp(setup: Setup, servers: int, target: float) -> Outcome:
    """DistributedDataParallel's speed on bpsr, against its speed on Gloo."""
    bench = _train(setup, "lab.ranks.ddp", servers)
    return Outcome(_compare(bench, "bpsr", "Gloo", ">=", target), bench)


def cross_barrier(setup: Setup) -> Outcome:
    """What it gains to overlap the transfers with the next forward pass."""
    bench = _train(setup, "lab.ranks.cross_barrier", LAB_WORKERS)
    compute, transfer = bench["compute_seconds"], bench["transfer_seconds"]
    likeness = 100 * min(compute, transfer) / max(compute, transfer)
    detail = f"compute {compute:.3f} s (batch {bench['batch']}), transfer {transfer:.3f} s"
    figures = _compare(bench, "CrossBarrier", "plain", ">", 1)
    figures.append(Figure("shorter time / longer time", likeness, ">=", 70, "%", detail))
    return Outcome(figures, bench)


TRAINING_SCENARIOS = {
    "ddp+4": Scenario(
        "DDP on ResNet-18, bpsr against Gloo, with 4 workers and 4 servers",
        partial(ddp, servers=4, target=1.3),
        RATE,
        iterations=ITERATIONS,
    ),
    "ddp+0": Scenario(
        "the same with no servers",
        partial(ddp, servers=0, target=0.97),
        RATE,
        iterations=ITERATIONS,
    ),
    "cross-barrier": Scenario(
        "on 4+4, CrossBarrier against DistributedOptimizer, with compute as long as transfer",
        cross_barrier,
        RATE,
        iterations=ITERATIONS,
    ),
}
