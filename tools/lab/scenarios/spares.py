"""The scenarios in which servers come, drain, or are slower than the workers."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

from lab.job import add_daemon, run_job
from lab.lab import Lab, bits_per_second
from lab.processes import JobError, Processes
from lab.scenario import Figure, Outcome, Scenario, Setup, show_seconds
from lab.work import TCP_PAYLOAD_SHARE

WORKERS = 4
# Of the iterations that a job without servers would have made meanwhile.
ARRIVAL, NOTICE = 0.15, 0.55
SLOW_SHARE, VERY_SLOW_SHARE = 0.4, 0.1


def _link_rate(setup: Setup) -> float:
    assert setup.rate is not None
    return bits_per_second(setup.rate)


def _limit(setup: Setup, servers: float) -> float:
    """For servers whose links are together as fast as so many workers'."""
    n, once = WORKERS, setup.size * 8 / (_link_rate(setup) * TCP_PAYLOAD_SHARE)
    return once * 2 * n * (n - 1) / (n * n + servers * n - 2 * servers)


def _share(measure: str, seconds: Sequence[float], limit: float, target: float | None) -> Figure:
    if not seconds:
        raise JobError(f"no iteration was left to time the {measure}; raise --iterations")
    median = statistics.median(seconds)
    detail = f"{show_seconds(median)}, limit {show_seconds(limit)}"
    return Figure(measure, 100 * limit / median, ">=", target, "%", detail)


def _flags(setup: Setup) -> tuple[str, ...]:
    return (f"--size={setup.size}", "--in-place", *setup.rounds)


def _set_rates(setup: Setup, lab: Lab, shares: Sequence[float]) -> None:
    """shares gives each server's link's rate, against a worker's."""
    for number, share in enumerate(shares):
        lab.set_rate(WORKERS + number, f"{share * _link_rate(setup) / 1e3:.0f}kbit")


def _wait_for_start(job: Processes) -> None:
    job.wait_until(lambda: "started" in job.with_role("scheduler")[0].said())


def _come_and_go(setup: Setup, shares: Sequence[float]) -> tuple[dict[str, Any], list[float]]:
    """Servers with links of these shares come to a running job, and later get SIGTERM.

    Also gives the times when they came, got it, and had gone."""
    plan = setup.plan(WORKERS, 0, *_flags(setup), BPSR_LOG_LEVEL="info")
    length = setup.iterations * _limit(setup, 0)
    with Lab(WORKERS + len(shares), setup.rate) as lab, run_job(plan, lab) as job:
        _set_rates(setup, lab, shares)
        _wait_for_start(job)
        time.sleep(ARRIVAL * length)
        arrived = time.time()
        servers = [
            add_daemon(job, plan, "server", WORKERS + number) for number in range(len(shares))
        ]
        time.sleep((NOTICE - ARRIVAL) * length)
        noticed = time.time()
        for server in servers:
            server.process.terminate()
        job.wait_until(lambda: all(server.poll() == 0 for server in servers))
        drained = time.time()
        return job.finish(), [arrived, noticed, drained]


def _longest_delay(row: dict[str, Any], arrived: float) -> Figure:
    steps = list(zip(row["ended"], row["seconds"], strict=True))
    usual = statistics.median(took for ended, took in steps if ended < arrived)
    longest = max(took for ended, took in steps if ended >= arrived)
    detail = f"{show_seconds(longest)}, against {show_seconds(usual)}"
    return Figure("longest step beyond the usual", longest - usual, "<=", 0.25, "s", detail)


def slow_spot(setup: Setup, share: float) -> Outcome:
    bench, (arrived, *_) = _come_and_go(setup, [share])
    return Outcome([_longest_delay(bench["results"][0], arrived)], bench)


def spot(setup: Setup) -> Outcome:
    bench, (arrived, noticed, drained) = _come_and_go(setup, [1] * WORKERS)
    (row,) = bench["results"]
    # An iteration began after the one before it had ended.
    rounds = list(zip(row["ended"], row["ended"][1:], row["seconds"][1:], strict=False))
    limit = _limit(setup, WORKERS)
    served = [(began, took) for began, ended, took in rounds if arrived < began < ended < noticed]
    fast_from = next((began for began, took in served if limit / took >= 0.95), noticed)
    figures = [
        Figure("time until 95% of the new limit", fast_from - arrived, "<=", 2, "s"),
        _longest_delay(row, arrived),
        _share("share with servers", [t for began, t in served if began >= fast_from], limit, 95),
        Figure("time to drain", drained - noticed, "<=", None, "s"),
        _share("share after", [t for b, _, t in rounds if b > drained], _limit(setup, 0), 95),
    ]
    return Outcome(figures, bench)


def _run_with(setup: Setup, shares: Sequence[float]) -> dict[str, Any]:
    with Lab(WORKERS + len(shares), setup.rate) as lab:
        _set_rates(setup, lab, shares)
        with run_job(setup.plan(WORKERS, len(shares), *_flags(setup)), lab) as job:
            return job.finish()


def slow_servers(setup: Setup) -> Outcome:
    bench = _run_with(setup, [SLOW_SHARE] * WORKERS)
    limit = _limit(setup, SLOW_SHARE * WORKERS)
    return Outcome([_share("share of the limit", bench["results"][0]["seconds"], limit, 90)], bench)


def one_slow_server(setup: Setup) -> Outcome:
    bench = _run_with(setup, [1, 1, VERY_SLOW_SHARE])
    beside, without = (b["results"][0]["median_seconds"] for b in (bench, _run_with(setup, [1, 1])))
    detail = f"{show_seconds(beside)} with it, {show_seconds(without)} without"
    return Outcome([Figure("time / time without", beside / without, "<=", 1, "x", detail)], bench)


def slowing_server(setup: Setup) -> Outcome:
    """One of four servers loses most of its rate while the job runs."""
    plan = setup.plan(WORKERS, WORKERS, *_flags(setup), BPSR_LOG_LEVEL="info")
    with Lab(2 * WORKERS, setup.rate) as lab, run_job(plan, lab) as job:
        _wait_for_start(job)
        time.sleep(ARRIVAL * setup.iterations * _limit(setup, WORKERS))
        lab.set_rate(WORKERS, f"{SLOW_SHARE * _link_rate(setup) / 1e3:.0f}kbit")
        slowed = time.time()
        bench = job.finish()
    (row,) = bench["results"]
    limit = _limit(setup, WORKERS - 1 + SLOW_SHARE)
    rounds = zip(row["ended"], row["seconds"], strict=True)
    settled = max((ended for ended, took in rounds if limit / took < 0.9), default=slowed)
    figures = [
        Figure("time until it settles", settled - slowed, "<=", None, "s"),
        _share("share of the new limit", row["seconds"][-5:], limit, 90),
    ]
    return Outcome(figures, bench)


_SLOW = Scenario("4+4, 1 Gbit/s, but the servers at 400 Mbit/s", slow_servers)
SPARE_SCENARIOS = {
    "spot": Scenario("4 servers come to a running 4+0, and then drain", spot, iterations=20),
    **{
        f"spot-{percent}": Scenario(
            f"the same with one server, at {percent}% of the workers' rate",
            functools.partial(slow_spot, share=percent / 100),
            iterations=20,
        )
        for percent in (1, 10, 50)
    },
    "slow-servers": _SLOW,
    "slow-server": dataclasses.replace(
        _SLOW, summary="4+2, with and without a third at a tenth of the rate", run=one_slow_server
    ),
    "slowing-server": Scenario(
        "4+4, and one server's link drops to 400 Mbit/s", slowing_server, iterations=26
    ),
}
