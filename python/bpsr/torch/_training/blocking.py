"""The calls that wait. Those that return new tensors are differentiable, as in Horovod."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch

from ..._frameworks.arguments import check_integers
from ..._frameworks.casts import check_compressor
from ..._frameworks.reduce_ops import Average, ReduceOp, rule_of
from ..._job import Handle
from ..._native import Rule
from .._memory import check_movable
from . import chain, collectives, half_range, handles, sparse
from .compression import Compression, Compressor
from .handles import member_names, synchronize
from .process_sets import ProcessSet, global_process_set

_Mapping = Callable[[torch.Tensor], torch.Tensor]


class _Attach(torch.autograd.Function):
    """Makes an output that has been computed already depend on an input."""

    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, output: list[torch.Tensor], backward: _Mapping
    ) -> torch.Tensor:
        ctx.backward_function = backward
        return output[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.backward_function(gradient), None, None


def _attach(tensor: torch.Tensor, output: torch.Tensor, backward: _Mapping) -> torch.Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return output
    # In a list, or autograd would take it for an input and forbid writing to the result.
    return cast(torch.Tensor, _Attach.apply(tensor, [output], backward))


def _backward_name(name: str | None) -> str | None:
    return name and f"{name}.backward"


def _require_linear(rule: Rule) -> None:
    if rule not in (Rule.SUM, Rule.AVG):
        raise NotImplementedError(
            f"op={ReduceOp(rule).name} has no gradient; detach the tensor, or use allgather and "
            "reduce its result"
        )


def _attach_allgather(
    tensor: torch.Tensor, output: torch.Tensor, name: str | None, process_set: ProcessSet
) -> torch.Tensor:
    shape = tensor.shape

    def backward(gradient: torch.Tensor) -> torch.Tensor:
        rows = shape[0] if shape else 1
        all_rows = allgather(torch.tensor([rows]), _backward_name(name), process_set)
        first = int(all_rows[: process_set.group().rank].sum())
        mean = allreduce(gradient, name=_backward_name(name), process_set=process_set)
        return mean[first : first + rows].reshape(shape)

    return _attach(tensor, output, backward)


@dataclasses.dataclass(frozen=True)
class _Reduction:
    """What the calls that combine tensors, and that take a compression, have in common."""

    move: Callable[..., Handle[torch.Tensor]]
    """collectives.push_pull or reducescatter."""
    compression: Compressor
    op: ReduceOp | None
    average: bool | None = None
    prescale: float = 1.0
    postscale: float = 1.0
    process_set: ProcessSet = global_process_set

    def of_all(
        self, tensors: Iterable[torch.Tensor], names: Iterable[str | None]
    ) -> list[torch.Tensor]:
        finishes: list[_Mapping] = []

        def start(tensor: torch.Tensor, name: str | None) -> Handle[torch.Tensor]:
            handle, finish = self._start(tensor, name)
            finishes.append(finish)
            return handle

        pairs = zip(tensors, names, strict=False)
        outputs = chain.start_all(functools.partial(start, *pair) for pair in pairs).wait()
        return [finish(output) for finish, output in zip(finishes, outputs, strict=True)]

    def of(self, tensor: torch.Tensor, name: str | None) -> torch.Tensor:
        handle, finish = self._start(tensor, name)
        return finish(handle.wait())

    def _start(
        self, tensor: torch.Tensor, name: str | None
    ) -> tuple[Handle[torch.Tensor], _Mapping]:
        """Also gives what makes the call's result of the handle's."""
        group, compression = self.process_set.group(), self.compression
        with collectives.checking(group, name):
            rule = rule_of(self.op, self.average)
            collectives.require_tensor(tensor)
            check_compressor(compression)
            if compression is not Compression.none:
                check_movable(tensor)
                collectives.wait_until_readable(tensor)
            if is_scaled := half_range.applies(compression, tensor.dtype, rule):
                compression = Compression.none
            wire, context = compression.compress(tensor)
        factors = {"prescale": self.prescale, "postscale": self.postscale}

        def move(wire: torch.Tensor, name: str) -> Handle[torch.Tensor]:
            return self.move(group, wire, rule, name)

        def finish(output: torch.Tensor) -> torch.Tensor:
            backward = functools.partial(self._backward, rule, name, is_scaled)
            return compression.decompress(_attach(wire, output, backward), context)

        if is_scaled:
            return half_range.combine(group, wire, rule, name, move, **factors), finish
        return self.move(group, wire, rule, name, **factors), finish

    def _backward(
        self, rule: Rule, name: str | None, is_scaled: bool, gradient: torch.Tensor
    ) -> torch.Tensor:
        _require_linear(rule)
        name, scale = _backward_name(name), self.prescale * self.postscale
        if self.move is collectives.reducescatter:
            factor = scale * (self.process_set.group().size if rule == Rule.SUM else 1)
            return allgather(gradient * factor, name, self.process_set)
        compression = self.compression if is_scaled else Compression.none
        return allreduce(
            gradient, None, name, compression, ReduceOp(rule), 1, scale, self.process_set
        )


_allreduce = functools.partial(collectives.push_pull, toward_zero=True)


def push_pull(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Compressor = Compression.none,
) -> torch.Tensor:
    """Gives the mean of the ranks' tensors, or their sum."""
    with collectives.checking(global_process_set.group(), name):
        check_integers(version=version)
    move = functools.partial(collectives.push_pull, priority=priority)
    return _Reduction(move, compression, None, average).of(tensor, name)


def push_pull_inplace(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
) -> torch.Tensor:
    handle = handles.push_pull_async_inplace(tensor, average, name, version, priority)
    return cast(torch.Tensor, synchronize(handle))


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Combines the ranks' tensors by op, which is Average by default."""
    factors = prescale_factor, postscale_factor
    if isinstance(tensor, torch.Tensor) and tensor.is_sparse:
        group, rule = process_set.group(), rule_of(op, average)
        return sparse.allreduce(group, tensor, rule, name, 0, *factors).wait()
    return _Reduction(_allreduce, compression, op, average, *factors, process_set).of(tensor, name)


def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    handle = handles.allreduce_async_(
        tensor, average, name, op, prescale_factor, postscale_factor, process_set
    )
    return cast(torch.Tensor, synchronize(handle))


def grouped_allreduce(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    factors = prescale_factor, postscale_factor
    reduction = _Reduction(_allreduce, compression, op, average, *factors, process_set)
    return reduction.of_all(tensors, member_names(name))


def grouped_allreduce_(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    handle = handles.grouped_allreduce_async_(
        tensors, average, name, op, prescale_factor, postscale_factor, process_set
    )
    return cast(list[torch.Tensor], synchronize(handle))


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Gives the tensor of root_rank, which is a global rank."""
    output = synchronize(handles.broadcast_async(tensor, root_rank, name, process_set))

    def backward(gradient: torch.Tensor) -> torch.Tensor:
        mean = allreduce(gradient, name=_backward_name(name), process_set=process_set)
        return mean if process_set.group().job.rank == root_rank else mean * 0

    return _attach(tensor, output, backward)


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    handle = handles.broadcast_async_(tensor, root_rank, name, process_set)
    return cast(torch.Tensor, synchronize(handle))


def allgather(
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Joins the ranks' tensors along dimension 0, in which they may differ."""
    output = synchronize(handles.allgather_async(tensor, name, process_set))
    return _attach_allgather(tensor, output, name, process_set)


def grouped_allgather(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    outputs = synchronize(handles.grouped_allgather_async(tensors, name, process_set))
    return [
        _attach_allgather(tensor, output, member, process_set)
        for tensor, output, member in zip(tensors, outputs, member_names(name), strict=False)
    ]


def alltoall(
    tensor: torch.Tensor,
    splits: torch.Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends splits[r] rows to each rank r. Given splits, it also returns the splits received."""
    output, rows = collectives.alltoall(process_set.group(), tensor, splits, name).wait()

    def backward(gradient: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, alltoall(gradient, rows, _backward_name(name), process_set)[0])

    output = _attach(tensor, output, backward)
    return output if splits is None else (output, torch.tensor(rows, dtype=torch.int32))


def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Combines the ranks' tensors, and gives each rank its slice of dimension 0."""
    factors = prescale_factor, postscale_factor
    reduction = _Reduction(collectives.reducescatter, compression, op, None, *factors, process_set)
    return reduction.of(tensor, name)


def grouped_reducescatter(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    factors = prescale_factor, postscale_factor
    reduction = _Reduction(collectives.reducescatter, compression, op, None, *factors, process_set)
    return reduction.of_all(tensors, member_names(name))
