"""Broadcasts Gluon's parameters, some of which get their shape only in a forward pass.

Importing this changes Parameter.data, and only for parameters that await a broadcast: see the end.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx

from .._call import integer
from .._frameworks import basics, lists, server_weights
from .._native import Error, Status
from .._objects import allgather_state
from . import memory

# Named, since a forward pass may make these calls anywhere among the program's own.
_NAME = "byteps.parameters"


def broadcast_arrays(arrays: Mapping[str, Any], root_rank: int, name: str | None = None) -> None:
    with basics.current_job().world.counting_refusals("push_pull", name):
        root = integer(root_rank, "root_rank", 0, basics.size() - 1)
        hosts = [memory.on_host(array) for array in arrays.values()]
    with mx.autograd.pause():
        memory.in_place(hosts, list(arrays), lambda entries: lists.broadcast(name, entries, root))
        for host, array in zip(hosts, arrays.values(), strict=True):
            memory.write_back(host, array)
    world = basics.current_job().world
    if world.rank != root and (servers := server_weights.existing(world)) is not None:
        for host in hosts:
            servers.note_received(memory.view(host))


def spread(copies: list[Any]) -> None:
    """Gives this rank's other devices the first one's value."""
    for other in copies[1:]:
        copies[0].copyto(other)


def in_order(params: Mapping[str, Any]) -> list[Any]:
    """Gluon numbers a process's blocks, so one rank's dense9 may be another's dense10."""

    def padded(name: str) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), name)

    return [params[name] for name in sorted(params, key=padded)]


class Broadcast:
    """Gives each parameter the root's value before it is next used.

    If for_training, only a use that autograd records counts, so one rank may run inference alone.
    """

    def __init__(self, params: Sequence[Any], root_rank: int, for_training: bool) -> None:
        self._waiting = dict(enumerate(params))
        self._root_rank, self._for_training = root_rank, for_training
        for param in params:
            vars(param).setdefault("_bpsr_broadcasts", []).append(self)

    def preview(self) -> None:
        """Sends those that have a shape. They are sent again, since the root may yet load some."""
        self._send(is_last=True)

    def advance(self, is_last: bool = False) -> bool:
        """Sends those that have a shape. Gives whether every rank said is_last."""
        sent, are_all_last = self._send(is_last)
        for index in sent:
            self._waiting.pop(index)._bpsr_broadcasts.remove(self)
        return are_all_last

    def finish(self) -> None:
        """After a forward pass. Another rank's may still be meeting new parameters."""
        while self._waiting and not self.advance(is_last=True):
            pass

    def before_use(self) -> None:
        if mx.autograd.is_recording() or not self._for_training:
            self.advance()

    def _send(self, is_last: bool) -> tuple[list[int], bool]:
        """A shape that any rank knows, as from a checkpoint, serves them all."""
        own = {i: each.shape for i, each in self._waiting.items() if each._data is not None}
        counts, shapes, lasts = zip(
            *allgather_state((len(self._waiting), own, is_last), name=_NAME), strict=True
        )
        if len(set(counts)) > 1:
            raise Error(
                f"the ranks have {', '.join(map(str, counts))} parameters to broadcast; give every "
                "rank the same model",
                Status.MISMATCH,
            )
        known = {index: shape for each in shapes for index, shape in each.items()}
        copies = {}
        with basics.current_job().world.counting_refusals("push_pull", _NAME):
            for index in sorted(known):
                if (param := self._waiting[index])._deferred_init:
                    param.shape = known[index]
                    param._finish_deferred_init()
                copies[index] = param.list_data()
        firsts = {f"parameter_{index}": each[0] for index, each in copies.items()}
        broadcast_arrays(firsts, self._root_rank, _NAME)
        with mx.autograd.pause():
            for each in copies.values():
                spread(each)
        return list(copies), all(lasts)


_data = mx.gluon.Parameter.data


@functools.wraps(_data)
def _data_once_broadcast(self: Any, ctx: Any = None) -> Any:
    array = _data(self, ctx)
    for broadcast in tuple(vars(self).get("_bpsr_broadcasts", ())):
        broadcast.before_use()
    return array


mx.gluon.Parameter.data = _data_once_broadcast
