"""Collectives on pickled objects. Unpickling runs code, so the ranks must trust each other."""

import pickle
from typing import Any, TypeVar, cast

import numpy as np

from ._arrays import Array
from ._blocks import all_gather
from ._call import choose_group
from ._elementwise import broadcast
from ._job import Group
from ._native import Error, Status

T = TypeVar("T")


class _Parcel:
    """An object's pickle or, so that the peers aren't left waiting, the reason that it has none."""

    def __init__(self, obj: object) -> None:
        self.failure: Exception | None = None
        try:
            data = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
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


def broadcast_object(
    obj: T, root: int = 0, *, name: str | None = None, group: Group | None = None
) -> T:
    """root's object. root gets its own back, and the others' obj is ignored."""
    group = choose_group(group)
    own = _Parcel(obj) if group.rank == root else None
    label = broadcast(own.label if own else np.zeros(2, np.int64), root, name=name, group=group)
    data = broadcast(
        own.data if own else np.empty(label[0], np.uint8), root, name=name, group=group
    )
    _refuse_failure(root, label, data, own)
    return obj if own else cast(T, pickle.loads(data.data))


def allgather_object(obj: Any, *, name: str | None = None, group: Group | None = None) -> list[Any]:
    """A copy of each rank's object, in the order of ranks."""
    own = _Parcel(obj)
    group = choose_group(group)
    labels = all_gather(own.label[None], sizes=[1] * group.size, name=name, group=group)
    data = all_gather(own.data, sizes=labels[:, 0], name=name, group=group)
    pieces = np.split(data, np.cumsum(labels[:-1, 0]))
    for rank, piece in enumerate(pieces):
        _refuse_failure(rank, labels[rank], piece, own if rank == group.rank else None)
    return [pickle.loads(piece.data) for piece in pieces]
