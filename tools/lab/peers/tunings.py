"""The settings that each peer is tried with, for each kind of work.

The first of each list was the fastest on the machine of docs/performance.md, and is what a run
uses. tools/benchmark --search measures them all, and keeps the fastest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lab.scenario import GLOO, OPEN_MPI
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


def _eager(tuning: Tuning, limit: int) -> Tuning:
    """Sends up to limit bytes without waiting for the receiver, whose answer would queue."""
    names = "btl_tcp_eager_limit", "btl_tcp_rndv_eager_limit", "btl_tcp_max_send_size"
    return replace(tuning, parameters={**tuning.parameters, **dict.fromkeys(names, str(limit))})


def _system_tcp(tuning: Tuning) -> Tuning:
    return replace(tuning, reno=False)


def _packed(tuning: Tuning) -> Tuning:
    return replace(tuning, packed=True)


_OWN_CHOICE = Tuning()
_RING = _mpi("allreduce", "ring")
_SEGMENTED = _mpi("allreduce", "segmented_ring", 256 * KIB)
_HALVING = _mpi("allreduce", "rabenseifner")
_EAGER_RING = _eager(_RING, 64 * MIB)
_TWO_LEVELS = Tuning({"coll_han_priority": "100"})

_GLOO_BLOCKS = [_gloo(), _system_tcp(_gloo())]
_GLOO_UNSHAPED = [_gloo(), _system_tcp(_gloo()), _gloo(pieces=4), _gloo(devices=2, pieces=4)]
_MPI_LOCAL = [_OWN_CHOICE, _RING, _SEGMENTED, _mpi("allreduce", "segmented_ring", MIB), _HALVING]

TUNINGS = {
    GLOO: {
        "sum": [_gloo(), _system_tcp(_gloo()), _gloo(pieces=4), _gloo(devices=2, pieces=4)],
        "two levels": [_gloo(), _system_tcp(_gloo()), _gloo(pieces=4)],
        "gradients": [_gloo(), _gloo(devices=2), _packed(_gloo())],
        "small": [_packed(_gloo()), _gloo()],
        "broadcast": [_gloo(), _system_tcp(_gloo()), _gloo(pieces=16)],
        "all-gather": _GLOO_BLOCKS,
        "reduce-scatter": _GLOO_BLOCKS,
        "all-to-all": _GLOO_BLOCKS,
        "delay": [_gloo(), _system_tcp(_gloo()), _gloo(pieces=4), _gloo(devices=2, pieces=4)],
        "local-2": _GLOO_UNSHAPED,
        "local-4": _GLOO_UNSHAPED,
        "latency": [_gloo(), _system_tcp(_gloo())],
        "unshaped": _GLOO_UNSHAPED,
    },
    OPEN_MPI: {
        "sum": [
            _RING,
            _system_tcp(_RING),
            _OWN_CHOICE,
            _SEGMENTED,
            _EAGER_RING,
            _eager(_SEGMENTED, MIB),
        ],
        "two levels": [_RING, _OWN_CHOICE, _TWO_LEVELS, _EAGER_RING, _eager(_TWO_LEVELS, MIB)],
        "gradients": [_RING, _EAGER_RING, _packed(_RING), _packed(_EAGER_RING)],
        "small": [_packed(_RING), _packed(_EAGER_RING), _OWN_CHOICE],
        "broadcast": [
            _mpi("bcast", "pipeline", 32 * KIB),
            _mpi("bcast", "pipeline", 256 * KIB),
            _mpi("bcast", "scatter_allgather_ring"),
            _OWN_CHOICE,
        ],
        "all-gather": [
            _mpi("allgather", "ring"),
            _eager(_mpi("allgather", "ring"), 64 * MIB),
            _OWN_CHOICE,
        ],
        "reduce-scatter": [
            _mpi("reduce_scatter", "ring"),
            _eager(_mpi("reduce_scatter", "ring"), 64 * MIB),
            _OWN_CHOICE,
        ],
        "all-to-all": [
            _mpi("alltoall", "pairwise"),
            _eager(_mpi("alltoall", "pairwise"), 64 * MIB),
            _mpi("alltoall", "linear"),
            _OWN_CHOICE,
        ],
        "delay": [_RING, _EAGER_RING, _system_tcp(_EAGER_RING), _OWN_CHOICE],
        "local-2": _MPI_LOCAL,
        "local-4": _MPI_LOCAL,
        "latency": [
            _OWN_CHOICE,
            _mpi("allreduce", "recursive_doubling"),
            _mpi("allreduce", "basic_linear"),
            _system_tcp(_OWN_CHOICE),
        ],
        "unshaped": [
            _OWN_CHOICE,
            _RING,
            _SEGMENTED,
            _system_tcp(_SEGMENTED),
            _eager(_SEGMENTED, MIB),
        ],
    },
}
