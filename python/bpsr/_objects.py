"""Collectives on pickled objects.

Unpickling runs code, so the user's calls trust the other ranks. bpsr's own, on states, don't.
"""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from . import _pickles
from ._arrays import Array
from ._blocks import all_gather
from ._call import choose_group
from ._elementwise import broadcast
from ._job import Group
from ._native import Error, Status

T = TypeVar("T")
_Dump = Callable[[object], bytes]
_Load = Callable[[memoryview, int], Any]
"""Takes a pickle and the rank that sent it."""


class _Parcel:
    """An object's pickle or, so that the peers aren't left waiting, the reason that it has none."""

    def __init__(self, obj: object, dump: _Dump) -> None:
        self.failure: Exception | None = None
        try:
            data = dump(obj)
        except Exception as error:
            self.failure = error
            data = f"{type(error).__name__}: {error}".encode(errors="replace")
        self.data = np.frombuffer(data, np.uint8)
        self.label = np.array([len(data), self.failure is not None], np.int64)


def _refuse_failure(rank: int, label: Array, data: Array, own: _Parcel | None) -> None:
    if label[1]:
        cause = own.failure if own else None
        raise Error(
            f"rank {rank}'s object can't be pickled ({data.tobytes().decode()}); send plain data",
            Status.ARGUMENT if cause else Status.MISMATCH,
        ) from cause


def _broadcast(
    obj: T, root: int, name: str | None, group: Group | None, dump: _Dump, load: _Load
) -> T:
    group = choose_group(group)
    own = _Parcel(obj, dump) if group.rank == root else None
    label = broadcast(own.label if own else np.zeros(2, np.int64), root, name=name, group=group)
    data = broadcast(
        own.data if own else np.empty(label[0], np.uint8), root, name=name, group=group
    )
    _refuse_failure(root, label, data, own)
    return obj if own else cast(T, load(data.data, group.ranks[root]))


def _all_gather(
    obj: object, name: str | None, group: Group | None, dump: _Dump, load: _Load
) -> list[Any]:
    own = _Parcel(obj, dump)
    group = choose_group(group)
    labels = all_gather(own.label[None], sizes=[1] * group.size, name=name, group=group)
    data = all_gather(own.data, sizes=labels[:, 0], name=name, group=group)
    pieces = np.split(data, np.cumsum(labels[:-1, 0]))
    for rank, piece in enumerate(pieces):
        _refuse_failure(rank, labels[rank], piece, own if rank == group.rank else None)
    return [load(piece.data, rank) for rank, piece in zip(group.ranks, pieces, strict=True)]


def _dump_anything(obj: object) -> bytes:
    return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)


def _load_anything(data: memoryview, _sender: int) -> Any:
    return pickle.loads(data)


def broadcast_object(
    obj: T, root: int = 0, *, name: str | None = None, group: Group | None = None
) -> T:
    """root's object. root gets its own back, and the others' obj is ignored."""
    return _broadcast(obj, root, name, group, _dump_anything, _load_anything)


def allgather_object(obj: Any, *, name: str | None = None, group: Group | None = None) -> list[Any]:
    """A copy of each rank's object, in the order of ranks."""
    return _all_gather(obj, name, group, _dump_anything, _load_anything)


def broadcast_state(
    state: T,
    root: int,
    name: str | None = None,
    group: Group | None = None,
    load: _Load = _pickles.load,
) -> T:
    """As broadcast_object, for plain data and whatever else load admits."""
    return _broadcast(state, root, name, group, _pickles.dump, load)


def allgather_state(state: T, name: str | None = None, group: Group | None = None) -> list[T]:
    """As allgather_object, for plain data and the classes in this rank's state."""
    return _all_gather(
        state, name, group, _pickles.dump, lambda data, rank: _pickles.load(data, rank, [state])
    )
