"""The calls that return at once, with a number to give to poll and synchronize."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..._frameworks.arguments import check_integers
from ..._frameworks.reduce_ops import Average, ReduceOp, rule_of
from ..._job import Handle
from ..._native import Rule
from . import chain, collectives, sparse
from .chain import Stages
from .process_sets import ProcessSet, global_process_set

_numbers = itertools.count(1)
_handles: dict[int, Handle[Any]] = {}


def _number(handle: Handle[Any]) -> int:
    number = next(_numbers)
    _handles[number] = handle
    return number


def poll(handle: int) -> bool:
    """Whether synchronize would return at once."""
    return handle not in _handles or _handles[handle].done()


def synchronize(handle: int) -> Any:
    """Waits, and gives the output. A handle that is unknown or spent gives None."""
    if (operation := _handles.get(handle)) is None:
        return None
    try:
        return operation.wait()
    finally:
        if operation.done():
            _handles.pop(handle, None)


def declare(name: str) -> int:
    """Names need no declaration."""
    return 0


def checked_rule(
    process_set: ProcessSet, name: str | None, op: ReduceOp | None, average: bool | None = None
) -> Rule:
    with collectives.checking(process_set.group(), name):
        return rule_of(op, average)


def member_names(name: str | None) -> Iterator[str | None]:
    """For the tensors of a grouped call."""
    return (collectives.part_name(name, index) for index in itertools.count())


def _grouped(start: Callable[..., int], tensors: Iterable[torch.Tensor], name: str | None) -> int:
    def member(tensor: torch.Tensor, name: str | None) -> Handle[Any]:
        return _handles.pop(start(tensor, name=name))

    pairs = zip(tensors, member_names(name), strict=False)
    return _number(chain.start_all(functools.partial(member, *pair) for pair in pairs))


def _push_pull(
    tensor: torch.Tensor,
    average: bool,
    name: str | None,
    version: int,
    priority: int,
    in_place: bool,
) -> int:
    group = global_process_set.group()
    with collectives.checking(group, name):
        check_integers(version=version)
        rule = rule_of(None, average)
    return _number(
        collectives.push_pull(group, tensor, rule, name, in_place=in_place, priority=priority)
    )


def push_pull_async(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> int:
    return _push_pull(tensor, average, name, version, priority, in_place=False)


def push_pull_async_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> int:
    return _push_pull(tensor, average, name, version, priority, in_place=True)


_gradient_counts: Iterator[int] = itertools.count(1)


def byteps_torch_set_num_grads(num_grads: int) -> int:
    global _gradient_counts
    if num_grads < 1:
        raise ValueError(f"num_grads is {num_grads}; give 1 or more")
    _gradient_counts = itertools.cycle(range(1, num_grads + 1))
    return 0


def push_pull_group_sync_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> tuple[int, int]:
    """Also gives this call's number, from 1 up to that of byteps_torch_set_num_grads."""
    return _push_pull(tensor, average, name, version, priority, in_place=True), next(
        _gradient_counts
    )


def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    group, rule = process_set.group(), checked_rule(process_set, name, op, average)
    return _number(
        collectives.push_pull(
            group,
            tensor,
            rule,
            name,
            prescale=prescale_factor,
            postscale=postscale_factor,
            toward_zero=True,
        )
    )


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    group, rule = process_set.group(), checked_rule(process_set, name, op, average)
    return _number(
        collectives.push_pull(
            group,
            tensor,
            rule,
            name,
            in_place=True,
            prescale=prescale_factor,
            postscale=postscale_factor,
            toward_zero=True,
        )
    )


def grouped_allreduce_async(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    def start(tensor: torch.Tensor, name: str | None) -> int:
        return allreduce_async(
            tensor, average, name, op, prescale_factor, postscale_factor, process_set
        )

    return _grouped(start, tensors, name)


def grouped_allreduce_async_(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    def start(tensor: torch.Tensor, name: str | None) -> int:
        return allreduce_async_(
            tensor, average, name, op, prescale_factor, postscale_factor, process_set
        )

    return _grouped(start, tensors, name)


def sparse_allreduce_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
) -> Callable[[], torch.Tensor]:
    """As in Horovod, its handle is a function that waits and gives the result."""
    return sparse.allreduce(process_set.group(), tensor, rule_of(op), name).wait


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _number(
        collectives.broadcast(process_set.group(), tensor, root_rank, name, in_place=False)
    )


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _number(
        collectives.broadcast(process_set.group(), tensor, root_rank, name, in_place=True)
    )


def _output(handle: Handle[tuple[torch.Tensor, list[int]]], with_rows: bool) -> Stages[Any]:
    output, rows = yield handle
    return (output, torch.tensor(rows, dtype=torch.int32)) if with_rows else output


def allgather_async(
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    handle = collectives.allgather(process_set.group(), tensor, name)
    return _number(chain.start(_output(handle, with_rows=False)))


def grouped_allgather_async(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _grouped(functools.partial(allgather_async, process_set=process_set), tensors, name)


def alltoall_async(
    tensor: torch.Tensor,
    splits: torch.Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    handle = collectives.alltoall(process_set.group(), tensor, splits, name)
    return _number(chain.start(_output(handle, with_rows=splits is not None)))


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    group, rule = process_set.group(), checked_rule(process_set, name, op)
    return _number(
        collectives.reducescatter(
            group, tensor, rule, name, prescale=prescale_factor, postscale=postscale_factor
        )
    )


def grouped_reducescatter_async(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    def start(tensor: torch.Tensor, name: str | None) -> int:
        return reducescatter_async(tensor, name, op, process_set, prescale_factor, postscale_factor)

    return _grouped(start, tensors, name)
