"""The scenarios that train with PyTorch. Only their ranks import it."""

import dataclasses
import os
import statistics
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from lab.job import Job
from lab.lab import Lab
from lab.scenarios import LAB_WORKERS, Figure, Outcome, Scenario, Setup

RATE = "500mbit"
PACKAGES = ("bpsr", "torch", "torchvision")
TOOLS = Path(__file__).resolve().parents[1]
# The two runs sum in different orders, and each step compounds the rounding.
LOSS_TOLERANCE_PPM = 100


def why_unusable(python: str) -> str | None:
    """The reason that python can't run the ranks, or None if it can."""
    code = (
        f"from importlib.util import find_spec; print(*(p for p in {PACKAGES} if not find_spec(p)))"
    )
    try:
        done = subprocess.run([python, "-c", code], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"{python} can't be run: {error}"
    missing = done.stdout.split()
    return f"{python} lacks {', '.join(missing)}" if missing else None


def _train(setup: Setup, module: str, servers: int) -> dict[str, Any]:
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TOOLS)]))
    plan = setup.plan(
        LAB_WORKERS,
        servers,
        f"--iterations={setup.iterations}",
        f"--warm-up={setup.warm_up}",
        PYTHONPATH=path,
        OMP_NUM_THREADS="1",
        # Gloo would publish the address of the host name, which all the lab's hosts share.
        GLOO_SOCKET_IFNAME="eth0",
    )
    plan = dataclasses.replace(plan, script=(setup.python, "-m", module))
    with Lab(LAB_WORKERS + servers, setup.rate) as lab, Job(plan, lab) as job:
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
    ),
    "ddp+0": Scenario("the same with no servers", partial(ddp, servers=0, target=0.97), RATE),
    "cross-barrier": Scenario(
        "on 4+4, CrossBarrier against DistributedOptimizer, with compute as long as transfer",
        cross_barrier,
        RATE,
    ),
}
