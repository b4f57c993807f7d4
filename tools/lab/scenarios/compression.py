"""The scenarios of compression: its cost, its bytes, its accuracy and the time that it saves."""

import dataclasses
import json
import statistics

from lab.job import run_job
from lab.lab import Lab
from lab.peers.gloo import torch_variables
from lab.processes import JobError, Processes
from lab.scenario import GLOO, Figure, Outcome, Scenario, Setup, show_seconds
from lab.work import MIB

# Each one's float32 bytes over those of its records.
RATIOS = {
    "bf16": 2,
    "fp16": 2,
    "int8": 3.94,
    "dithering:4": 7.88,
    "onebit": 28,
    "topk:0.01": 66.4,
    "randomk:0.01": 100,
}
FAST = ("bf16", "fp16", "int8", "onebit")
ACCURATE = (*FAST, "topk:0.01")
RACERS = ("onebit", "topk:0.01")
MOMENTUM_FIRST = ", momentum first"
POWER_SGD, POWER_SGD_RANK = "PowerSGD", 2
WORKERS = 4
GOAL_PERCENT = 85
DATA = ("dataset-fashion-mnist",)


def rates(setup: Setup) -> Outcome:
    """Bytes of the float32 tensor a second, on one core."""
    figures = []
    for method in RATIOS:
        flags = "--workload=codecs", f"--compression={method}", f"--size={setup.size}"
        with run_job(setup.plan(1, 0, *flags, *setup.rounds)) as job:
            rows = job.finish()["results"]
        for row in rows:
            target = 1 if method in FAST and row["name"] != "recode" else None
            rate = row["algorithm_bytes_per_second"] / 1e9
            figures.append(Figure(f"{method}: {row['name']}", rate, ">=", target, "GB/s"))
    return Outcome(figures)


def _bytes_each_way(setup: Setup, lab: Lab, method: str) -> tuple[float, float]:
    """What a worker sends in one push-pull, and what the servers send for each worker."""
    workers = lab.hosts // 2
    before = [lab.sent_bytes(host) for host in range(lab.hosts)]
    flags = f"--compression={method}", f"--size={setup.size}", "--in-place", *setup.rounds
    with run_job(setup.plan(workers, workers, *flags), lab) as job:
        job.finish()
    rounds = setup.warm_up + setup.iterations
    sent = [(lab.sent_bytes(host) - start) / rounds for host, start in enumerate(before)]
    return statistics.mean(sent[:workers]), statistics.mean(sent[workers:])


def link_bytes(setup: Setup) -> Outcome:
    """The links' own counters, so headers, acknowledgements and the job's start are in them."""
    figures = []
    for workers, methods in ((WORKERS, tuple(RATIOS)), (2 * WORKERS, RACERS)):
        with Lab(2 * workers, setup.rate) as lab:
            sent = {method: _bytes_each_way(setup, lab, method) for method in ("none", *methods)}
        for method, (up, down) in sent.items():
            saving = sum(sent["none"]) / (up + down)
            target = 0.85 * RATIOS[method] if method in RATIOS else None
            detail = f"{up:,.0f} bytes up and {down:,.0f} down, for each worker"
            measure = f"{workers}+{workers}, {method}: fewer"
            figures.append(Figure(measure, saving, ">=", target, "x", detail))
    return Outcome(figures)


def accuracy(setup: Setup) -> Outcome:
    """The bits don't depend on links or servers, so this runs on loopback, with none."""
    runs = ["none", *RATIOS, *(each + MOMENTUM_FIRST for each in (*RACERS, "randomk:0.01"))]
    variables = {**setup.settings, **torch_variables()}
    with Processes(None, setup.timeout_seconds * len(runs) * setup.iterations) as job:
        for seed in range(1, setup.iterations + 1):
            command = [setup.python, "-m", "lab.ranks.accuracy", *runs, f"--seed={seed}"]
            job.start("seed", 0, command, variables)
        job.finish("seed")
        by_seed = [json.loads(node.printed()) for node in job.nodes]
    found = {run: [percents[run] for percents in by_seed] for run in runs}
    figures = []
    for method, percents in found.items():
        target = statistics.mean(found["none"]) - 1 if method in ACCURATE else None
        detail = "by seed: " + ", ".join(f"{percent:.2f}" for percent in percents)
        figures.append(Figure(method, statistics.mean(percents), ">=", target, "%", detail))
    return Outcome(figures)


def race(setup: Setup) -> Outcome:
    """The time is that of the steps, without the tests between them."""
    flags = *RACERS, POWER_SGD, GLOO, f"--goal={GOAL_PERCENT}"
    plan = dataclasses.replace(
        setup.plan(WORKERS, WORKERS, *flags, **torch_variables()),
        script=(setup.python, "-m", "lab.ranks.race"),
        timeout_seconds=2 * setup.timeout_seconds,
    )
    with Lab(2 * WORKERS, setup.rate) as lab, run_job(plan, lab) as job:
        bench = job.finish()
    runs = bench["runs"]
    figures, seconds = [], {method: sum(run["seconds"]) for method, run in runs.items()}
    for method, run in runs.items():
        if not run["is_same"]:
            raise JobError(f"with {method}, the ranks ended with different weights")
        if run["accuracy"] < GOAL_PERCENT:
            raise JobError(f"{method} ended at {run['accuracy']:.2f}%, short of {GOAL_PERCENT}%")
        pace = show_seconds(statistics.median(run["seconds"]))
        detail = f"{run['steps']} steps of {pace}, {seconds[GLOO] / seconds[method]:.1f} x sooner"
        figures.append(
            Figure(f"{method} to {GOAL_PERCENT}%", seconds[method], "<=", None, "s", detail)
        )
    best = min(RACERS, key=lambda method: seconds[method])
    figures.append(Figure("sooner than Gloo", seconds[GLOO] / seconds[best], ">=", 8, "x", best))
    return Outcome(figures, bench)


CODEC_SCENARIOS = {
    "codecs": Scenario(
        "each compressor's rates on one core, on 32 MiB", rates, None, 32 * MIB, iterations=3
    ),
    "codec-bytes": Scenario(
        "the bytes that each compressor puts on the links for 32 MiB, on 4+4, and some on 8+8",
        link_bytes,
        size=32 * MIB,
        iterations=3,
    ),
}
CODEC_TRAINING_SCENARIOS = {
    "codec-accuracy": Scenario(
        "each compressor's accuracy on Fashion-MNIST, with 4 ranks; -n is the seeds",
        accuracy,
        None,
        iterations=8,
        packages=DATA,
    ),
    "codec-race": Scenario(
        "the time to 85% on it, on 4+4 at 100 Mbit/s, against Gloo and PowerSGD",
        race,
        "100mbit",
        packages=DATA,
    ),
}
