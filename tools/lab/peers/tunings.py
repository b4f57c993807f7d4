"""The settings that each peer is tried with, for each kind of work.

The first of each list is the fastest on two cores. A run measures that one, and where the
processor sets the pace the second too. Across sizes it measures all. So does
tools/benchmark --search.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lab.scenario import BARE_LOOP, GLOO, OPEN_MPI
from lab.work import KIB, MIB


@dataclass(frozen=True)
class Tuning:
    """One way to run a peer."""

    parameters: Mapping[str, str] = field(default_factory=dict)
    reno: bool = True
    """Or else the system's congestion control."""
    packed: bool = False
    """Whether a list is copied into one buffer and back, as DDP and Horovod do."""

    def __str__(self) -> str:
        words = ["reno" if self.reno else "the system's TCP", *["packed"] * self.packed]
        return ", ".join(words + [f"{name}={value}" for name, value in self.parameters.items()])


def _gloo(devices: int = 1, pieces: int = 1) -> Tuning:
    """Each device has its own connections and two threads, which take one piece at a time."""
    return Tuning({"devices": str(devices), "pieces": str(pieces)})


def _mpi(collective: str, algorithm: str, segment: int = 0) -> Tuning:
    name = f"coll_tuned_{collective}_algorithm"
    return Tuning({name: algorithm, **({f"{name}_segmentsize": str(segment)} if segment else {})})


def _ring(segment: int) -> Tuning:
    return _mpi("allreduce", "segmented_ring", segment)


def _eager(tuning: Tuning) -> Tuning:
    """Sends without waiting for the receiver, whose answer would queue behind its own data."""
    names = "btl_tcp_eager_limit", "btl_tcp_max_send_size", "btl_tcp_rndv_eager_limit"
    limits = dict.fromkeys(names, str(64 * MIB))
    return replace(tuning, parameters={**tuning.parameters, **limits})


def _copying(tuning: Tuning) -> Tuning:
    """Within a machine, through shared memory and without waiting for the receiver."""
    names = "btl_vader_eager_limit", "btl_vader_max_send_size", "btl_vader_rndv_eager_limit"
    limits = dict.fromkeys(names, str(128 * KIB))
    return replace(tuning, parameters={**tuning.parameters, **limits})


def _system_tcp(tuning: Tuning) -> Tuning:
    return replace(tuning, reno=False)


def _packed(tuning: Tuning) -> Tuning:
    return replace(tuning, packed=True)


def _mpi_blocks(collective: str, algorithm: str) -> list[Tuning]:
    return [_eager(_mpi(collective, algorithm)), _mpi(collective, algorithm), _OWN_CHOICE]


_OWN_CHOICE = Tuning()
_WHOLE_RING = _mpi("allreduce", "ring")
# Segments under the default eager limit of 64 KiB.
_FINE_RING = _ring(60 * KIB)
# Version 4.1.4 crashes in han's other algorithm.
_TWO_LEVELS = Tuning({"coll_han_priority": "100", "coll_han_use_simple_allreduce": "1"})
_GLOO_BULK = [_gloo(pieces=4), _gloo(), _gloo(devices=2, pieces=16), _system_tcp(_gloo())]
_GLOO_WHOLE = [_gloo(), _system_tcp(_gloo())]

USUALLY_TRIED = {"sizes": None, "unshaped": 2, "latency": 2}
TUNINGS = {
    GLOO: {
        "sum": _GLOO_BULK,
        "two levels": _GLOO_BULK,
        "gradients": [_packed(_gloo(pieces=4)), _gloo(devices=2), _gloo()],
        "small": [_packed(_gloo(pieces=4)), _packed(_gloo()), _gloo()],
        "broadcast": [_gloo(pieces=16), *_GLOO_WHOLE],
        "all-gather": _GLOO_WHOLE,
        "reduce-scatter": _GLOO_WHOLE,
        "all-to-all": _GLOO_WHOLE,
        "delay": [_gloo(devices=2, pieces=4), _system_tcp(_gloo(devices=2, pieces=4)), _gloo()],
        "loss": [_system_tcp(_gloo(devices=2, pieces=4)), _system_tcp(_gloo()), _gloo()],
        "sizes": [_gloo()],
        "latency": [_gloo()],
        "unshaped": _GLOO_BULK,
    },
    OPEN_MPI: {
        "sum": [_FINE_RING, _eager(_WHOLE_RING), _system_tcp(_FINE_RING), _WHOLE_RING, _OWN_CHOICE],
        "two levels": [_TWO_LEVELS, _eager(_WHOLE_RING), _FINE_RING, _OWN_CHOICE],
        "gradients": [_ring(256 * KIB), _FINE_RING, _packed(_FINE_RING)],
        "small": [_packed(_FINE_RING), _OWN_CHOICE],
        "broadcast": [
            _mpi("bcast", "pipeline", 256 * KIB),
            _mpi("bcast", "pipeline", 32 * KIB),
            _mpi("bcast", "scatter_allgather_ring"),
            _OWN_CHOICE,
        ],
        "all-gather": _mpi_blocks("allgather", "ring"),
        "reduce-scatter": _mpi_blocks("reduce_scatter", "ring"),
        "all-to-all": _mpi_blocks("alltoall", "pairwise"),
        "delay": [_eager(_WHOLE_RING), _system_tcp(_eager(_WHOLE_RING)), _WHOLE_RING],
        "sizes": [
            _OWN_CHOICE,
            _ring(MIB),
            _ring(256 * KIB),
            _copying(_mpi("allreduce", "recursive_doubling")),
            _copying(_ring(32 * KIB)),
        ],
        "latency": [
            _mpi("allreduce", "recursive_doubling"),
            _OWN_CHOICE,
            _mpi("allreduce", "basic_linear"),
        ],
        "unshaped": [_ring(MIB), _ring(256 * KIB), _OWN_CHOICE, _WHOLE_RING],
    },
    BARE_LOOP: {"sizes": [_OWN_CHOICE]},
}


def tunings_to_try(peer: str, kind: str, search: bool) -> list[Tuning]:
    return TUNINGS[peer][kind][: None if search else USUALLY_TRIED.get(kind, 1)]
