"""Operations that cut or join arrays along their first dimension. Sizes are numbers of rows."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import _sizes
from ._arrays import Array, Input, Output, address, element_type, readable, writable
from ._call import Call, blocking, choose_coding, choose_group, choose_rule, integer
from ._group import block_counts
from ._job import Group, Handle
from ._native import Error, Rule


class _Rows:
    """An array as rows, where a 0-dimensional one is a single row."""

    def __init__(self, array: Array, rule: Rule | None = None) -> None:
        self.array = np.atleast_1d(array)
        self.length = len(self.array)
        self.type, parts = element_type(array.dtype, rule)
        self.width = math.prod(self.array.shape[1:]) * parts

    def counts(self, sizes: Sequence[int]) -> Any:
        return block_counts([size * self.width for size in sizes])

    def output(self, out: Any, length: int) -> Output:
        return Output(out, (length, *self.array.shape[1:]), self.array.dtype)


def _listed(call: Call, sizes: Iterable[int], what: str) -> list[int]:
    listed = [integer(size, f"an entry of {what}", 0, sys.maxsize) for size in sizes]
    if len(listed) != call.group.size:
        raise Error(
            f"{what} has {len(listed)} entries, but each of {call.group.size} ranks needs one"
        )
    return listed


def _cut(call: Call, rows: _Rows, sizes: Iterable[int] | None, what: str) -> list[int]:
    """Without sizes, the first ranks get a row more where the rows don't divide evenly."""
    if sizes is None:
        each, extra = divmod(rows.length, call.group.size)
        return [each + (rank < extra) for rank in range(call.group.size)]
    listed = _listed(call, sizes, what)
    if sum(listed) != rows.length:
        raise Error(f"{what} must add up to x's {rows.length} rows, not to {sum(listed)}")
    return listed


def _gather(call: Call, x: Any, root: Any, sizes: Any, out: Any, operation: str) -> Handle[Any]:
    with call.checking(operation):
        rows = _Rows(readable(x))
        roots = [call.member(root, "root")] if operation == "gather" else []
        receives = roots in ([], [call.group.rank])

    def move(call: Call, sizes: Iterable[int]) -> Handle[Any]:
        with call.checking(operation):
            sizes = _listed(call, sizes, "sizes")
            if (own := sizes[call.group.rank]) != rows.length:
                raise Error(f"sizes must give this rank x's {rows.length} rows, not {own}")
            output = rows.output(out, sum(sizes)) if receives else None
            target = output.run if output else None
            source = Input(rows.array, apart_from=target)
        return call.submit(
            operation,
            *(address(source.run), address(target), rows.length * rows.width, rows.counts(sizes)),
            *(rows.type, *roots),
            reads=source,
            writes=output,
        )

    if sizes is None:
        own = [rows.length] * call.group.size
        return _sizes.exchange(call, rows.array, out if receives else None, own, move)
    return move(call, sizes)


def all_gather_async(
    x: Any,
    *,
    sizes: Iterable[int] | None = None,
    out: Any = None,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[Any]:
    """The ranks' x, one after another. Giving sizes, on every rank, saves a round trip."""
    call = Call(choose_group(group), name, priority, timeout)
    return _gather(call, x, None, sizes, out, "all_gather")


def gather_async(
    x: Any,
    root: int = 0,
    *,
    sizes: Iterable[int] | None = None,
    out: Any = None,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[Any]:
    """As all_gather, but only root gets the result. The others get None."""
    call = Call(choose_group(group), name, priority, timeout)
    return _gather(call, x, root, sizes, out, "gather")


def reduce_scatter_async(
    x: Any,
    *,
    average: bool = True,
    rule: Rule | None = None,
    sizes: Iterable[int] | None = None,
    out: Any = None,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
    gradient: bool = False,
    compression: str | None = None,
) -> Handle[Any]:
    """This rank's block of what push_pull would give. Its compressor must keep no state."""
    call = Call(choose_group(group), name, priority, timeout)
    with call.checking("reduce_scatter"):
        options = choose_coding(compression)
        rule = choose_rule(average, rule)
        rows = _Rows(readable(x), rule)
        sizes = _cut(call, rows, sizes, "sizes")
        own = sizes[call.group.rank]
        output = rows.output(out, own)
        source = Input(rows.array, apart_from=output.run)
    return call.submit(
        "reduce_scatter",
        *(address(source.run), address(output.run), own * rows.width, rows.counts(sizes)),
        *(rows.type, rule),
        reads=source,
        writes=output,
        gradient=bool(gradient),
        **options,
    )


def scatter_async(
    x: Any,
    out: Any,
    root: int = 0,
    *,
    sizes: Iterable[int] | None = None,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[Any]:
    """Fills out with this rank's block of root's x. Only root's x and sizes are read."""
    call = Call(choose_group(group), name, priority, timeout)
    with call.checking("scatter"):
        root, view = call.member(root, "root"), writable(out)
        block = _Rows(view)
        output = Output(out, view.shape, view.dtype)
        source = run = counts = None
        if call.group.rank == root:
            rows = _Rows(readable(x))
            sizes = _cut(call, rows, sizes, "sizes")
            rows.output(block.array, sizes[root])  # For its check of out's shape and type.
            source = Input(rows.array, apart_from=output.run)
            run, counts = source.run, rows.counts(sizes)
    return call.submit(
        "scatter",
        *(address(run), address(output.run), block.length * block.width, counts, block.type, root),
        reads=source,
        writes=output,
    )


def all_to_all_async(
    x: Any,
    *,
    send_sizes: Iterable[int] | None = None,
    receive_sizes: Iterable[int] | None = None,
    out: Any = None,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[Any]:
    """Sends each rank a block of x, and gives the blocks that came, one after another.

    Giving receive_sizes, on every rank, saves a round trip.
    """
    call = Call(choose_group(group), name, priority, timeout)
    with call.checking("all_to_all"):
        rows = _Rows(readable(x))
        sent = _cut(call, rows, send_sizes, "send_sizes")

    def move(call: Call, received: Iterable[int]) -> Handle[Any]:
        with call.checking("all_to_all"):
            received = _listed(call, received, "receive_sizes")
            output = rows.output(out, sum(received))
            source = Input(rows.array, apart_from=output.run)
        return call.submit(
            "all_to_all",
            *(address(source.run), address(output.run), 0),
            *(rows.counts(sent), rows.counts(received), rows.type),
            reads=source,
            writes=output,
        )

    if receive_sizes is None:
        return _sizes.exchange(call, rows.array, out, sent, move)
    return move(call, receive_sizes)


all_gather = blocking(all_gather_async)
gather = blocking(gather_async)
reduce_scatter = blocking(reduce_scatter_async)
scatter = blocking(scatter_async)
all_to_all = blocking(all_to_all_async)
