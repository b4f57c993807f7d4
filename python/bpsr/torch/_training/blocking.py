"""The calls that wait. Those that return new tensors are differentiable, as in Horovod."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from ..._frameworks.casts import check_compressor
from ..._frameworks.reduce_ops import Average, ReduceOp, rule_of
from ..._native import Rule
from . import collectives, handles
from .compression import Compression, Compressor
from .handles import member_names, synchronize
from .process_sets import ProcessSet, global_process_set

_Backward = Callable[[torch.Tensor], torch.Tensor]


class _Attach(torch.autograd.Function):
    """Makes an output that has been computed already depend on an input."""

    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, output: list[torch.Tensor], backward: _Backward
    ) -> torch.Tensor:
        ctx.backward_function = backward
        return output[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.backward_function(gradient), None, None


def _attach(tensor: torch.Tensor, output: torch.Tensor, backward: _Backward) -> torch.Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return output
    # In a list, or autograd would take it for an input and forbid writing to the result.
    return cast(torch.Tensor, _Attach.apply(tensor, [output], backward))


def _backward_name(name: str | None) -> str | None:
    return name and f"{name}.backward"


def _compress(tensor: Any, compression: Compressor) -> tuple[Any, Any]:
    """A failure goes on to the call in the tensor's place, so that its refusal counts."""
    try:
        collectives.require_tensor(tensor)
        check_compressor(compression)
        return compression.compress(tensor)
    except Exception as error:
        return error, None


def _attach_allreduce(
    tensor: torch.Tensor,
    output: torch.Tensor,
    rule: Rule,
    name: str | None,
    scale: float,
    process_set: ProcessSet,
) -> torch.Tensor:
    def backward(gradient: torch.Tensor) -> torch.Tensor:
        _require_linear(rule)
        return allreduce(
            gradient,
            name=_backward_name(name),
            op=ReduceOp(rule),
            postscale_factor=scale,
            process_set=process_set,
        )

    return _attach(tensor, output, backward)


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


def _attach_reducescatter(
    tensor: torch.Tensor,
    output: torch.Tensor,
    rule: Rule,
    name: str | None,
    scale: float,
    process_set: ProcessSet,
) -> torch.Tensor:
    def backward(gradient: torch.Tensor) -> torch.Tensor:
        _require_linear(rule)
        factor = scale * (process_set.group().size if rule == Rule.SUM else 1)
        return allgather(gradient * factor, _backward_name(name), process_set)

    return _attach(tensor, output, backward)


def push_pull(
    tensor: torch.Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Compressor = Compression.none,
) -> torch.Tensor:
    """Gives the mean of the ranks' tensors, or their sum."""
    wire, context = _compress(tensor, compression)
    output = synchronize(handles.push_pull_async(wire, average, name, version, priority))
    output = _attach_allreduce(wire, output, rule_of(None, average), name, 1, global_process_set)
    return compression.decompress(output, context)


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
    if isinstance(tensor, torch.Tensor) and tensor.is_sparse:
        rule = rule_of(op, average)
        output = collectives.sparse_allreduce(process_set.group(), tensor, rule, name).wait()
        return collectives.scaled(output, prescale_factor * postscale_factor)
    wire, context = _compress(tensor, compression)
    output = synchronize(
        handles.allreduce_async(
            wire, average, name, op, prescale_factor, postscale_factor, process_set
        )
    )
    rule, scale = rule_of(op, average), prescale_factor * postscale_factor
    return compression.decompress(
        _attach_allreduce(wire, output, rule, name, scale, process_set), context
    )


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
    compressed = [_compress(tensor, compression) for tensor in tensors]
    wires = [wire for wire, _ in compressed]
    outputs = synchronize(
        handles.grouped_allreduce_async(
            wires, average, name, op, prescale_factor, postscale_factor, process_set
        )
    )
    rule, scale = rule_of(op, average), prescale_factor * postscale_factor
    return [
        compression.decompress(
            _attach_allreduce(wire, output, rule, member, scale, process_set), context
        )
        for (wire, context), output, member in zip(
            compressed, outputs, member_names(name), strict=False
        )
    ]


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
    wire, context = _compress(tensor, compression)
    output = synchronize(
        handles.reducescatter_async(wire, name, op, process_set, prescale_factor, postscale_factor)
    )
    rule, scale = rule_of(op), prescale_factor * postscale_factor
    return compression.decompress(
        _attach_reducescatter(wire, output, rule, name, scale, process_set), context
    )


def grouped_reducescatter(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    compressed = [_compress(tensor, compression) for tensor in tensors]
    wires = [wire for wire, _ in compressed]
    outputs = synchronize(
        handles.grouped_reducescatter_async(
            wires, name, op, process_set, prescale_factor, postscale_factor
        )
    )
    rule, scale = rule_of(op), prescale_factor * postscale_factor
    return [
        compression.decompress(
            _attach_reducescatter(wire, output, rule, member, scale, process_set), context
        )
        for (wire, context), output, member in zip(
            compressed, outputs, member_names(name), strict=False
        )
    ]
