"""Starts collectives on tensors. Each checks its arguments at once and gives a Handle."""

import contextlib
import math
import operator
import zlib
from collections.abc import Iterator, Sequence

import torch

from ..._compression import Coding
from ..._frameworks.arguments import check_texts
from ..._job import Group, Handle, block_counts
from ..._layout import shape_tag
from ..._native import Error, Rule
from .. import _streams
from .._memory import Memory
from . import chain
from .chain import Stages
from .process_sets import place_of_root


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
    """An exception stands for a tensor that could not be prepared."""
    if isinstance(tensor, Exception):
        raise tensor
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"a {type(tensor).__name__} was given; give a torch.Tensor")


def scaled(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    if factor == 1:
        return tensor
    exact = tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
    return (exact * factor).to(tensor.dtype)


def _memory(tensor: torch.Tensor, rule: Rule | None = None) -> Memory:
    require_tensor(tensor)
    return Memory(tensor, rule)


def _target(tensor: torch.Tensor, rule: Rule | None = None) -> Memory:
    memory = _memory(tensor, rule)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if memory.count and any(size > 1 and step == 0 for size, step in steps):
        raise ValueError("an expanded tensor can't be written in place; clone() it first")
    return memory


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
    tag: int | None = None,
) -> Handle[torch.Tensor]:
    """The ranks must agree on tag, or without one on the shape."""
    with checking(group, name):
        priority, prescale, postscale = operator.index(priority), float(prescale), float(postscale)
        source = (_target if in_place else _memory)(tensor, rule)
        target = source if in_place else Memory(tensor.new_empty(tensor.shape), rule)
        if prescale != 1:
            source = Memory(scaled(tensor.detach(), prescale), rule)

    def finish() -> torch.Tensor:
        result = target.write_back()
        if postscale != 1:
            _streams.write(result.detach(), scaled(result.detach(), postscale))
        return result

    arguments = (source.address, target.address, source.count, source.type, rule)
    return group.submit(
        "push_pull",
        *arguments,
        finish=finish,
        keep=(source, target),
        name=full_name(name),
        priority=priority,
        gradient=gradient is not None,
        layout=shape_tag(tensor.shape) if tag is None else tag,
        stream=_streams.of(tensor),
        **gradient or {},
    )


def broadcast(
    group: Group, tensor: torch.Tensor, root_rank: int, name: str | None, *, in_place: bool
) -> Handle[torch.Tensor]:
    with checking(group, name):
        require_tensor(tensor)
        root = place_of_root(group, root_rank)
        if not in_place:
            tensor = tensor.detach().clone()
        memory = _target(tensor)
    arguments = (memory.address, memory.count, memory.type, root)
    return group.submit(
        "broadcast",
        *arguments,
        finish=memory.write_back,
        keep=memory,
        name=full_name(name),
        layout=shape_tag(tensor.shape),
        stream=_streams.of(tensor),
    )


def _exchange_rows(
    group: Group, to_each: Sequence[int], like: torch.Tensor, name: str | None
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
        name=full_name(name),
        layout=_tag(like.shape[1:]),
    )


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
            rows = yield _exchange_rows(group, [len(source.tensor)] * group.size, tensor, name)
            yield earlier_calls
            target, counts = _room_for(rows, source)
            arguments = (source.address, target.address, source.count, block_counts(counts))
            data = group.submit(
                "all_gather",
                *arguments,
                source.type,
                finish=target.write_back,
                keep=(source, target),
                name=_data_name(name),
                priority=priority,
                stream=_streams.of(tensor),
            )
        return (yield data), rows

    return chain.start(stages())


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
        source = _memory(tensor)
        sent = _checked_splits(splits, _rows(tensor), group.size)
    sent_counts = [count * math.prod(tensor.shape[1:]) * source.parts for count in sent]

    def stages() -> Stages[tuple[torch.Tensor, list[int]]]:
        with chain.turn((group, name or None)) as earlier_calls:
            rows = yield _exchange_rows(group, sent, tensor, name)
            yield earlier_calls
            target, counts = _room_for(rows, source)
            blocks = (block_counts(sent_counts), block_counts(counts))
            arguments = (source.address, target.address, 0, *blocks, source.type)
            data = group.submit(
                "all_to_all",
                *arguments,
                finish=target.write_back,
                keep=(source, target),
                name=_data_name(name),
                stream=_streams.of(tensor),
            )
        return (yield data), rows

    return chain.start(stages())


def reducescatter(
    group: Group,
    tensor: torch.Tensor,
    rule: Rule,
    name: str | None,
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> Handle[torch.Tensor]:
    """The first ranks get one more row each if the rows don't divide."""
    with checking(group, name):
        require_tensor(tensor)
        postscale = float(postscale)
        source = Memory(scaled(tensor.detach(), float(prescale)), rule)
        share, extra = divmod(_rows(tensor), group.size)
    rows = [share + (rank < extra) for rank in range(group.size)]
    target = Memory(tensor.new_empty((rows[group.rank], *tensor.shape[1:])), rule)
    counts = block_counts([count * math.prod(tensor.shape[1:]) * source.parts for count in rows])
    arguments = (source.address, target.address, target.count, counts, source.type, rule)
    return group.submit(
        "reduce_scatter",
        *arguments,
        finish=lambda: scaled(target.write_back(), postscale),
        keep=(source, target),
        name=full_name(name),
        layout=_tag(tensor.shape),
        stream=_streams.of(tensor),
    )


def sparse_allreduce(
    group: Group, tensor: torch.Tensor, rule: Rule, name: str | None, priority: int = 0
) -> Handle[torch.Tensor]:
    """Gathers indices and values, so the result holds every entry that some rank had."""
    index_name, value_name = (part_name(name, part) for part in ("indices", "values"))
    with checking(group, index_name), checking(group, value_name):
        require_tensor(tensor)
        if not tensor.is_sparse or tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(
                "give a sparse COO tensor in host memory or on a GPU, or use allreduce"
            )
        if rule not in (Rule.SUM, Rule.AVG):
            raise ValueError("sparse tensors take only op=Sum or op=Average; use to_dense()")
        mine = tensor.detach().coalesce()
    parts = [
        allgather(group, mine.indices().t(), index_name, priority),
        allgather(group, mine.values(), value_name, priority),
    ]

    def stages() -> Stages[torch.Tensor]:
        (indices, _), (values, _) = yield from chain.all_of(parts)
        # Checked, since a peer's tensor may have been larger.
        total = torch.sparse_coo_tensor(indices.t(), values, mine.shape, check_invariants=True)
        total = total.coalesce()
        if rule == Rule.AVG:
            whole = not (values.is_floating_point() or values.is_complex())
            total.values().div_(group.size, rounding_mode="floor" if whole else None)
        return total

    return chain.start(stages())
