"""Starts collectives on tensors. Each checks its arguments at once and gives a Handle."""

import contextlib
import math
import operator
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ... import _overlap
from ..._compression import Coding
from ..._frameworks.arguments import check_texts
from ..._group import block_counts
from ..._job import Group, Handle
from ..._layout import shape_tag
from ..._native import Error, Rule
from .. import _streams
from .._memory import Memory, as_output, own_view, region_of
from . import chain
from .chain import Stages
from .process_sets import place_of_root
from .scaling import Form, form_of

T = TypeVar("T")

overwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The memory of broadcasts in place, which leave a tensor's version as it is."""


def full_name(name: str | None) -> str | None:
    """Calls without a name match by their order."""
    return f"byteps.{name}" if name else None


def part_name(name: str | None, part: object) -> str | None:
    """What is not text stays as it is, to be refused."""
    return f"{name}.{part}" if name and isinstance(name, str) else name


@contextlib.contextmanager
def checking(group: Group, name: str | None) -> Iterator[None]:
    """Wraps a call's checks, so that a refusal fails the peers' calls too."""
    with group.counting_refusals("push_pull", full_name(name)):
        check_texts(name=name)
        try:
            yield
        except Error as error:
            raise ValueError(str(error)) from None


def require_tensor(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"a {type(tensor).__name__} was given; give a torch.Tensor")


def wait_until_readable(tensor: torch.Tensor) -> None:
    """For the calls in flight that write it, and raises their failure."""
    turn: Handle[Any] = Handle()
    uses = [_overlap.Deferred([region_of(own_view(tensor))])]
    try:
        if not _overlap.enter(None, turn, turn, uses, [], turn.set_result):
            for writer in turn.wait():
                writer.wait()
    finally:
        _overlap.release(None, turn)


def _room_like(source: Memory, shape: Sequence[int], rule: Rule) -> Memory:
    """In the type that the source travels in."""
    return Memory(source.elements().new_empty(shape), rule)


def _restoring(target: Memory, form: Form) -> Callable[[], torch.Tensor]:
    restore = form.restore
    return target.write_back if restore is None else lambda: restore(target.write_back())


def _tag_with_form(tag: int, source: Memory, form: Form, rule: Rule) -> int:
    """The library compares types and rules, but sees only those in which the tensor travels."""
    if form.rule == rule and source.elements().dtype == source.dtype:
        return tag
    return zlib.crc32(repr((tag, source.dtype, rule.name)).encode())


def _tag(shape: Sequence[int]) -> int:
    """As an operation's layout, it makes equal counts in different shapes a mismatch."""
    return zlib.crc32(repr(tuple(shape)).encode())


def _rows(tensor: torch.Tensor) -> int:
    if tensor.dim() == 0:
        raise ValueError("the tensor has no dimension to split; reshape it first")
    return tensor.size(0)


def push_pull(
    group: Group,
    tensor: torch.Tensor,
    rule: Rule,
    name: str | None,
    *,
    in_place: bool = False,
    priority: int = 0,
    gradient: Coding | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    toward_zero: bool = False,
    tag: int | None = None,
) -> Handle[torch.Tensor]:
    """The ranks must agree on tag, or without one on the shape."""
    with checking(group, name):
        require_tensor(tensor)
        priority = operator.index(priority)
        factors = float(prescale), float(postscale)
        form = form_of(tensor.dtype, rule, group.size, *factors, toward_zero)
        if in_place:
            source = target = as_output(
                tensor, form.rule, convert=form.convert, restore=form.restore
            )
        else:
            source = Memory(tensor, form.rule, convert=form.convert)
            target = _room_like(source, tensor.shape, form.rule)
    return group.submit(
        "push_pull",
        *(source.address, target.address, source.count, source.type, form.rule),
        finish=target.write_back if in_place else _restoring(target, form),
        reads=[source],
        writes=[target],
        name=full_name(name),
        priority=priority,
        gradient=gradient is not None,
        layout=_tag_with_form(shape_tag(tensor.shape) if tag is None else tag, source, form, rule),
        stream=_streams.of(tensor),
        **gradient or {},
    )


def broadcast(
    group: Group, tensor: torch.Tensor, root_rank: int, name: str | None, *, in_place: bool
) -> Handle[torch.Tensor]:
    with checking(group, name):
        require_tensor(tensor)
        root = place_of_root(group, root_rank)
        memory = as_output(tensor) if in_place else Memory(tensor, convert=_row_major_copy)
        if in_place:
            overwritten.add(own_view(tensor).untyped_storage())
    return group.submit(
        "broadcast",
        *(memory.address, memory.count, memory.type, root),
        finish=memory.write_back if in_place else lambda: _as_tensor(memory),
        keep=memory,
        reads=[memory] if group.rank == root else [],
        writes=[memory] if in_place else [],
        name=full_name(name),
        layout=shape_tag(tensor.shape),
        stream=_streams.of(tensor),
    )


def _row_major_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_tensor(memory: Memory) -> torch.Tensor:
    """The run, laid out as a clone of the tensor would be."""
    tensor = memory.tensor
    run = memory.elements().view(tensor.shape).detach()
    return run if tensor.is_contiguous() else torch.empty_like(tensor).copy_(run)


def _exchange_rows(
    group: Group, to_each: Sequence[int], source: Memory, name: str | None
) -> Handle[list[int]]:
    """Tells each rank how many rows are coming, and checks that rows are alike."""
    sent = Memory(torch.tensor(to_each, dtype=torch.int64, device="cpu"))
    received = Memory(torch.empty_like(sent.tensor))
    arguments = (sent.address, received.address, 1, None, None, sent.type)
    return group.submit(
        "all_to_all",
        *arguments,
        finish=received.tensor.tolist,
        keep=(sent, received),
        reads=[_overlap.Deferred(source.regions)],
        name=full_name(name),
        layout=_tag(source.tensor.shape[1:]),
    )


def _holding(source: Memory, stages: Stages[T]) -> Handle[T]:
    """Keeps later calls from writing the source until the second stage has read it."""
    handle = chain.start(stages)
    _overlap.hold(handle, [_overlap.Deferred(source.regions)], [])
    return handle


def _room_for(rows: Sequence[int], source: Memory) -> tuple[Memory, list[int]]:
    """A tensor for that many rows like the source's, and each block's count."""
    row = source.tensor.shape[1:]
    counts = [count * math.prod(row) * source.parts for count in rows]
    return Memory(source.tensor.new_empty((sum(rows), *row))), counts


def _data_name(name: str | None) -> str:
    return f"byteps's rows of {name or 'an unnamed call'}"


def allgather(
    group: Group, tensor: torch.Tensor, name: str | None, priority: int = 0
) -> Handle[tuple[torch.Tensor, list[int]]]:
    """Gives the ranks' tensors joined along dimension 0, and each one's rows."""
    with checking(group, name):
        require_tensor(tensor)
        source = Memory(tensor.detach().reshape(1) if tensor.dim() == 0 else tensor)

    def stages() -> Stages[tuple[torch.Tensor, list[int]]]:
        with chain.turn((group, name or None)) as earlier_calls:
            rows = yield _exchange_rows(group, [len(source.tensor)] * group.size, source, name)
            yield earlier_calls
            source.prepare(was_held=True)
            target, counts = _room_for(rows, source)
            arguments = (source.address, target.address, source.count, block_counts(counts))
            data = group.submit(
                "all_gather",
                *arguments,
                source.type,
                finish=target.write_back,
                keep=(source, target),
                is_later_stage=True,
                name=_data_name(name),
                priority=priority,
                stream=_streams.of(tensor),
            )
        return (yield data), rows

    return _holding(source, stages())


def _checked_splits(splits: torch.Tensor | Sequence[int] | None, rows: int, size: int) -> list[int]:
    if splits is None:
        if rows % size:
            raise ValueError(f"{rows} rows don't divide among {size} ranks; give splits")
        return [rows // size] * size
    counts = [operator.index(count) for count in splits]
    if len(counts) != size or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(f"splits is {counts}; give {size} counts that add up to the {rows} rows")
    return counts


def alltoall(
    group: Group,
    tensor: torch.Tensor,
    splits: torch.Tensor | Sequence[int] | None,
    name: str | None,
) -> Handle[tuple[torch.Tensor, list[int]]]:
    """Gives what the ranks sent to this one, and each one's rows."""
    with checking(group, name):
        require_tensor(tensor)
        source = Memory(tensor)
        sent = _checked_splits(splits, _rows(tensor), group.size)
    sent_counts = [count * math.prod(tensor.shape[1:]) * source.parts for count in sent]

    def stages() -> Stages[tuple[torch.Tensor, list[int]]]:
        with chain.turn((group, name or None)) as earlier_calls:
            rows = yield _exchange_rows(group, sent, source, name)
            yield earlier_calls
            source.prepare(was_held=True)
            target, counts = _room_for(rows, source)
            blocks = (block_counts(sent_counts), block_counts(counts))
            arguments = (source.address, target.address, 0, *blocks, source.type)
            data = group.submit(
                "all_to_all",
                *arguments,
                finish=target.write_back,
                keep=(source, target),
                is_later_stage=True,
                name=_data_name(name),
                stream=_streams.of(tensor),
            )
        return (yield data), rows

    return _holding(source, stages())


def reducescatter(
    group: Group,
    tensor: torch.Tensor,
    rule: Rule,
    name: str | None,
    *,
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> Handle[torch.Tensor]:
    """The first ranks get one more row each if the rows don't divide."""
    with checking(group, name):
        require_tensor(tensor)
        factors = float(prescale), float(postscale)
        form = form_of(tensor.dtype, rule, group.size, *factors, toward_zero=True)
        source = Memory(tensor, form.rule, convert=form.convert)
        share, extra = divmod(_rows(tensor), group.size)
    rows = [share + (rank < extra) for rank in range(group.size)]
    target = _room_like(source, (rows[group.rank], *tensor.shape[1:]), form.rule)
    counts = block_counts([count * math.prod(tensor.shape[1:]) * source.parts for count in rows])
    return group.submit(
        "reduce_scatter",
        *(source.address, target.address, target.count, counts, source.type, form.rule),
        finish=_restoring(target, form),
        reads=[source],
        writes=[target],
        name=full_name(name),
        layout=_tag_with_form(_tag(tensor.shape), source, form, rule),
        stream=_streams.of(tensor),
    )
