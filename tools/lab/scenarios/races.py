"""The scenarios in which bpsr, Gloo and Open MPI do the same work, in turn."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from lab import ours
from lab.peers.best import best_tuning, in_turns, time_peer, time_tuned
from lab.processes import JobError
from lab.scenario import (
    GLOO,
    NO_CIPHER,
    OPEN_MPI,
    Figure,
    Outcome,
    Scenario,
    Setup,
    Timing,
    show_seconds,
)
from lab.scenarios import tensors
from lab.work import BLOCK_OPERATIONS, ELEMENT_BYTES, KIB, MIB, Cluster, Work, limit_seconds

PEERS = (GLOO, OPEN_MPI)
FEW_ITERATIONS = 3


@dataclass(frozen=True)
class Race:
    """Work on a cluster, and the targets. A figure without one is shown all the same."""

    cluster: Cluster
    tuning: str
    """The key of the peers' settings, in lab.peers.tunings."""
    work: Callable[[int], Work] = tensors.one_tensor
    least_share: float | None = None
    """Of the limit, in percent."""
    least_speed: Mapping[str, float] = field(default_factory=dict)
    """Against each peer."""
    is_judged_plain: bool = False
    """Whether those targets hold only without the cipher, which is then timed too."""
    most_sent: float | None = None
    """What a worker machine puts on its link, over the size."""
    against_one_tensor: bool = False
    most_against_one_tensor: float | None = None


def _spread(timing: Timing) -> str:
    return f"{show_seconds(min(timing.seconds))} to {show_seconds(max(timing.seconds))}"


def _own_figure(race: Race, timing: Timing, limit: float | None) -> Figure:
    median = timing.median_seconds
    if limit is None:
        value, unit = (1e6 * median, "us") if median < 1e-3 else (1e3 * median, "ms")
        return Figure("time", value, "<=", None, unit, _spread(timing))
    detail = f"{show_seconds(median)} ({_spread(timing)}), limit {show_seconds(limit)}"
    return Figure("share of the limit", 100 * limit / median, ">=", race.least_share, "%", detail)


def _peer_figure(race: Race, peer: str, theirs: Timing, own: Timing, limit: float | None) -> Figure:
    median = theirs.median_seconds
    share = f", {100 * limit / median:.0f}% of the limit" if limit else ""
    detail = f"{show_seconds(median)}{share}; {theirs.settings}"
    speed = median / own.median_seconds
    return Figure(f"speed against {peer}", speed, ">=", race.least_speed.get(peer), "x", detail)


def _without_cipher(figure: Figure) -> Figure:
    return dataclasses.replace(figure, measure="  without the cipher")


def _against_one_tensor(
    setup: Setup, race: Race, cluster: Cluster, work: Work, own: Timing
) -> Figure:
    whole = ours.measure(setup, cluster, tensors.one_tensor(work.bytes)).timing.median_seconds
    detail = f"one tensor of {work.bytes / MIB:.1f} MiB: {show_seconds(whole)}"
    ratio = own.median_seconds / whole
    return Figure("time / one tensor's", ratio, "<=", race.most_against_one_tensor, "x", detail)


def _time_again_in_turns(
    setup: Setup, race: Race, cluster: Cluster, work: Work, names: Iterable[str]
) -> dict[str, Timing]:
    def runner(name: str) -> Callable[[], Timing]:
        if name in PEERS:
            tuning = best_tuning(name, setup, cluster, work, race.tuning)
            return partial(time_tuned, name, setup, cluster, work, tuning)
        plain = {"BPSR_ENCRYPT": "0"} if name == NO_CIPHER else {}
        return partial(ours.time, setup, cluster, work, **plain)

    return in_turns({name: runner(name) for name in names})


def _peer_figures(
    race: Race, peer: str, timings: Mapping[str, Timing], limit: float | None
) -> Iterator[Figure]:
    figure = _peer_figure(race, peer, timings[peer], timings["bpsr"], limit)
    plain = timings.get(NO_CIPHER)
    yield dataclasses.replace(figure, target=None) if plain and race.is_judged_plain else figure
    if plain:
        yield _without_cipher(_peer_figure(race, peer, timings[peer], plain, limit))


def run(setup: Setup, race: Race) -> Outcome:
    cluster, work = dataclasses.replace(race.cluster, rate=setup.rate), race.work(setup.size)
    limit = limit_seconds(cluster, work)
    own = ours.measure(setup, cluster, work)
    timings, errors = {"bpsr": own.timing}, []
    # The peers don't encrypt.
    if setup.peers and cluster.machines > 1 and "BPSR_ENCRYPT" not in setup.settings:
        timings[NO_CIPHER] = ours.time(setup, cluster, work, BPSR_ENCRYPT="0")
    for peer in setup.peers:
        try:
            timings[peer] = time_peer(peer, setup, cluster, work, race.tuning)
        except JobError as error:
            errors.append(f"{peer}: {error}")
    if limit is None and setup.peers:
        rivals = [name for name in timings if name != GLOO or GLOO in race.least_speed]
        timings |= _time_again_in_turns(setup, race, cluster, work, rivals)

    figures = [_own_figure(race, timings["bpsr"], limit)]
    if NO_CIPHER in timings:
        figures.append(_without_cipher(_own_figure(race, timings[NO_CIPHER], limit)))
    if race.most_sent is not None:
        detail = " and ".join(f"{each / MIB:.1f} MiB" for each in own.sent_bytes)
        most = max(own.sent_bytes) / work.bytes
        figures.append(Figure("bytes on a link / size", most, "<=", race.most_sent, "x", detail))
    if race.against_one_tensor:
        figures.append(_against_one_tensor(setup, race, cluster, work, own.timing))
    for peer in setup.peers:
        figures += _peer_figures(race, peer, timings, limit) if peer in timings else []
    return Outcome(figures, own.bench, timings, limit, "\n".join(errors) or None)


def _scenario(
    summary: str,
    race: Race,
    size: int = 64 * MIB,
    iterations: int = 5,
    peers: Sequence[str] = PEERS,
) -> Scenario:
    return Scenario(
        summary,
        partial(run, race=race),
        race.cluster.rate,
        size,
        iterations,
        # Iterations of several seconds need none: the median leaves a slow first one out.
        warm_up=int(iterations > FEW_ITERATIONS),
        peers=peers,
        packages=["vde-wirefilter"] if race.cluster.round_trip_ms else [],
    )


def _gigabit(machines: int, servers: int, ranks_each: int = 1) -> Cluster:
    return Cluster(machines, servers, ranks_each, "1gbit")


def _list_scenario(summary: str, race: Race, counts: Sequence[int], iterations: int) -> Scenario:
    race = dataclasses.replace(race, work=partial(tensors.tensor_list, counts=counts))
    return _scenario(summary, race, sum(counts) * ELEMENT_BYTES, iterations)


def _broadcast(servers: int) -> Scenario:
    work = partial(tensors.one_tensor, operation="broadcast")
    race = Race(_gigabit(4, servers), "broadcast", work, least_share=90)
    return _scenario(f"4+{servers}, broadcast of 64 MiB, 1 Gbit/s", race)


def _with_blocks(operation: str) -> Scenario:
    work = partial(tensors.one_tensor, operation=operation, blocks=4)
    race = Race(_gigabit(4, 0), operation, work, least_speed={GLOO: 1 / 1.05})
    return _scenario(f"4+0, {operation} of 64 MiB, 1 Gbit/s", race)


def _lossy(percent: float, least_share: float, congestion: str | None = None) -> Scenario:
    cluster = Cluster(2, 0, 1, "100mbit", 50, percent, congestion=congestion)
    summary = f"2+0, 8 MiB, 100 Mbit/s, 50 ms round trip, {percent:g}% loss"
    summary += f", only {congestion} allowed" if congestion else ""
    race = Race(cluster, "loss", least_share=least_share, least_speed={GLOO: 1})
    return _scenario(summary, race, 8 * MIB, iterations=15, peers=[GLOO])


RACES = {
    "4+4": _scenario(
        "4 workers + 4 servers, 64 MiB, 1 Gbit/s",
        Race(_gigabit(4, 4), "sum", least_share=97, least_speed={GLOO: 1.45}),
    ),
    "4+2": _scenario("4+2, 64 MiB, 1 Gbit/s", Race(_gigabit(4, 2), "sum", least_share=97)),
    "4+0": _scenario("4+0, 64 MiB, 1 Gbit/s", Race(_gigabit(4, 0), "sum", least_share=97)),
    "8+8": _scenario(
        "8+8, 32 MiB, 500 Mbit/s",
        Race(Cluster(8, 8, rate="500mbit"), "sum", least_share=95, least_speed={GLOO: 1.65}),
        size=32 * MIB,
    ),
    "6+6": _scenario(
        "6+6, 12 MiB, 150 Mbit/s",
        Race(Cluster(6, 6, rate="150mbit"), "sum", least_share=95),
        size=12 * MIB,
    ),
    "6+3": _scenario(
        "6+3, 12 MiB, 150 Mbit/s",
        Race(Cluster(6, 3, rate="150mbit"), "sum", least_share=95),
        size=12 * MIB,
    ),
    "2x2+2": _scenario(
        "2 machines of 2 ranks + 2 servers, 64 MiB, 1 Gbit/s",
        Race(_gigabit(2, 2, ranks_each=2), "two levels", least_share=93, most_sent=1.07),
    ),
    "resnet-50": _list_scenario(
        "4+4, ResNet-50's 161 gradients, 1 Gbit/s",
        Race(_gigabit(4, 4), "gradients", least_share=95),
        tensors.gradient_counts("resnet-50"),
        iterations=5,
    ),
    "bert-base": _list_scenario(
        "4+4, BERT-base's 199 gradients, 1 Gbit/s",
        Race(_gigabit(4, 4), "gradients", least_share=95),
        tensors.gradient_counts("bert-base"),
        iterations=FEW_ITERATIONS,
    ),
    "small": _list_scenario(
        "4+4, 2,000 tensors of 4 B to 16 KiB, 1 Gbit/s",
        Race(_gigabit(4, 4), "small", against_one_tensor=True, most_against_one_tensor=1.25),
        tensors.small_counts(geometric=False),
        iterations=7,
    ),
    "broadcast+4": _broadcast(4),
    "broadcast+0": _broadcast(0),
    **{operation: _with_blocks(operation) for operation in BLOCK_OPERATIONS},
    "delay": _scenario(
        "2+2, 64 MiB, 100 Mbit/s, 50 ms round trip",
        Race(Cluster(2, 2, rate="100mbit", round_trip_ms=50), "delay", least_share=85),
        iterations=FEW_ITERATIONS,
    ),
    "cards": _scenario(
        "2+0, 64 MiB, two cards of 500 Mbit/s in each machine",
        Race(Cluster(2, rate="500mbit", cards=2), "sum", least_share=90),
        peers=[],
    ),
    "latency": _scenario(
        "4+0, one 4 KiB sum after another, unshaped links",
        Race(Cluster(4), "latency", tensors.series, least_speed={OPEN_MPI: 1 / 1.2}),
        size=4 * KIB,
        iterations=7,
    ),
    "unshaped": _scenario(
        "2+0, 64 MiB, unshaped links",
        Race(Cluster(2), "unshaped", least_speed={GLOO: 1.3, OPEN_MPI: 1}, is_judged_plain=True),
        iterations=15,
    ),
}

EXTRA_RACES = {
    "loss-0.1": _lossy(0.1, 90),
    "loss-1": _lossy(1, 70),
    "loss-cubic": _lossy(0.1, 60, "cubic"),
    "tiny": _list_scenario(
        "as small, with sizes in equal ratios and not equal steps",
        Race(_gigabit(4, 4), "small", against_one_tensor=True),
        tensors.small_counts(geometric=True),
        iterations=7,
    ),
}
