"""The scenarios in which a job loses its daemons, or shares them with another."""

import dataclasses
import itertools
import json
import random
import signal
import statistics
import time
from collections.abc import Sequence
from typing import Any

from lab.job import Plan, add_daemon, add_ranks
from lab.lab import Lab
from lab.peers.gloo import torch_variables
from lab.processes import Node, Processes
from lab.resets import reset_connections
from lab.scenario import Figure, Outcome, Scenario, Setup, show_seconds
from lab.work import MIB

WORKERS, SERVERS = 4, 2
PEER_TIMEOUT_SECONDS = 10
HARMS = {
    "server": "a server's kill",
    "scheduler": "the scheduler's kill",
    "reset": "a reset",
    "silence": "a server's silence",
}
POOL_SERVERS = 4
STARTING_SECONDS, SETTLING_SECONDS = 5, 5


def _script_plan(setup: Setup, module: str, servers: int, *flags: str) -> Plan:
    plan = setup.plan(WORKERS, servers, *flags, **torch_variables())
    return dataclasses.replace(plan, script=(setup.python, "-m", f"lab.ranks.{module}"))


def _replace(job: Processes, plan: Plan, daemon: Node) -> None:
    daemon.process.kill()
    daemon.process.wait()
    job.nodes.remove(daemon)
    add_daemon(job, plan, daemon.role, daemon.host)


def _harm(job: Processes, plan: Plan, kind: str) -> None:
    if kind == "reset":
        while not reset_connections(random.choice(job.nodes).process.pid):
            pass
        return
    victim = random.choice(job.with_role("scheduler" if kind == "scheduler" else "server"))
    if kind == "silence":
        victim.process.send_signal(signal.SIGSTOP)
        time.sleep(PEER_TIMEOUT_SECONDS + 2)
    _replace(job, plan, victim)


def _train(setup: Setup, harms: Sequence[str], *flags: str) -> tuple[list[Any], list[float]]:
    """Gives what each rank printed, and when each harm began and the last was over."""
    with Lab(WORKERS + SERVERS) as lab, Processes(lab, setup.timeout_seconds) as job:
        stop = job.folder / "stop"
        plan = _script_plan(setup, "unaware", SERVERS, f"--until={stop}", *flags)
        add_daemon(job, plan, "scheduler", 0)
        for server in range(SERVERS):
            add_daemon(job, plan, "server", WORKERS + server)
        ranks = add_ranks(job, plan)
        job.wait_until(lambda: "training" in ranks[0].said())
        times = []
        for kind in harms:
            time.sleep(random.uniform(0.5, 1))
            job.wait_until(lambda: True)
            times.append(time.time())
            _harm(job, plan, kind)
        if harms:
            time.sleep(1)
            stop.touch()
        job.finish()
        return [json.loads(rank.printed()) for rank in ranks], [*times, time.time()]


def losses(setup: Setup) -> Outcome:
    count = setup.iterations
    harms = [random.choice(["server", "scheduler"]) for _ in range(count)] + ["reset"] * count
    harms.append("silence")
    random.shuffle(harms)
    harmed, times = _train(setup, harms)
    ends = harmed[0]["ends"]
    calm, _ = _train(setup, [], f"--steps={len(ends)}")
    steps = [(end, end - start) for start, end in itertools.pairwise(ends)]
    pauses: dict[str, list[float]] = {}
    for kind, (start, end) in zip(harms, itertools.pairwise(times), strict=True):
        during = [seconds for at, seconds in steps if at > start and at - seconds < end]
        ended = [seconds for at, seconds in steps if start < at <= end]
        pauses.setdefault(kind, []).append(max(ended or during))
    figures = []
    for kind, seconds in sorted(pauses.items()):
        detail = f"median {show_seconds(statistics.median(seconds))}, of {len(seconds)}"
        most = 1 + PEER_TIMEOUT_SECONDS * (kind == "silence")
        figures.append(
            Figure(f"longest step at {HARMS[kind]}", max(seconds), "<", most, "s", detail)
        )
    usual = statistics.median(seconds for _, seconds in steps)
    unequal = sum(rank["weights"] != calm[0]["weights"] or not rank["finite"] for rank in harmed)
    detail = f"after {len(ends)} steps, of {show_seconds(usual)} as a rule"
    figures.append(Figure("ranks unlike an undisturbed run", unequal, "<=", 0, "", detail))
    return Outcome(figures, {"pauses": pauses})


def _step_seconds(setup: Setup, offsets: Sequence[float], compute: float) -> list[float]:
    """Runs a job for each offset, on machines of its own and the servers of one pool."""
    start = time.time() + STARTING_SECONDS
    first, last = start + SETTLING_SECONDS, start + SETTLING_SECONDS + setup.iterations
    plan = _script_plan(setup, "turns", POOL_SERVERS, f"--size={setup.size}")
    pool = dataclasses.replace(plan, settings={**plan.settings, "BPSR_PERSIST": "1"})
    hosts = WORKERS * len(offsets)
    with Lab(hosts + POOL_SERVERS, setup.rate) as lab, Processes(lab, setup.timeout_seconds) as job:
        add_daemon(job, pool, "scheduler", 0)
        for server in range(POOL_SERVERS):
            add_daemon(job, pool, "server", hosts + server)
        leaders = []
        for number, offset in enumerate(offsets):
            flags = (f"--start={start + offset}", f"--end={last}", f"--compute={compute}")
            own = dataclasses.replace(
                plan,
                flags=(*plan.flags, *flags),
                settings={**plan.settings, "BPSR_JOB_ID": f"job-{number}"},
            )
            leaders.append(add_ranks(job, own, WORKERS * number)[0])
        job.wait_until(lambda: all(rank.poll() == 0 for rank in job.with_role("worker")))
        timed = [[t for t in json.loads(n.printed())["ends"] if first < t < last] for n in leaders]
    return [(ends[-1] - ends[0]) / (len(ends) - 1) for ends in timed]


def two_jobs(setup: Setup) -> Outcome:
    (alone,) = _step_seconds(setup, [0], 0)
    together = _step_seconds(setup, [0, 0], 0)
    (alone_computing,) = _step_seconds(setup, [0], alone)
    in_turn = _step_seconds(setup, [0, alone], alone)

    def figure(measure: str, single: float, both: Sequence[float], target: float) -> Figure:
        detail = f"steps of {' and '.join(map(show_seconds, both))}; alone {show_seconds(single)}"
        return Figure(measure, 100 * single / max(both), ">=", target, "%", detail)

    return Outcome(
        [
            figure("the slower, both sending", alone, together, 45),
            figure("the slower, taking turns", alone_computing, in_turn, 90),
        ]
    )


POOL_SCENARIOS = {
    "losses": Scenario(
        "DDP on 4+2, through -n kills of daemons, as many resets, and one silent server",
        losses,
        None,
        iterations=50,
    ),
    "two-jobs": Scenario(
        "two jobs of 4 workers on a pool of 4 servers, for -n seconds, against one alone",
        two_jobs,
        "200mbit",
        16 * MIB,
        iterations=12,
    ),
}
