"""Blocking collectives on plain tensors, whose memory the library can have as it is.

Tensor parallelism makes many small ones, for which the general way's objects would cost many times
the call itself. Each function gives None to leave the call to that way, which also words refusals.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled

from ... import _overlap, _waiting
from ..._job import Handle
from .._memory import TYPES, Memory
from . import _gradients, _order, _posted
from ._collectives import RULES
from ._membership import Membership

_Outcome = Handle[None] | None
_TYPES = {dtype: int(kind) for dtype, kind in TYPES.items()}
_RULES = {op.value: int(rule) for op, rule in RULES.items() if op.name != "PREMUL_SUM"}
_PLAIN = (Tensor, torch.nn.Parameter)


def is_open(opts: Any) -> bool:
    """Older versions of torch don't say whether the caller waits."""
    return not (
        getattr(opts, "asyncOp", True)
        or opts.timeout.days >= 0  # An unset one is negative.
        or _order.in_callback()
        or _posted.messages
        or _profiler_enabled()
        or _gradients.options()
    )


def _type_of(tensor: Tensor) -> int | None:
    is_plain = (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )
    return _TYPES.get(tensor.dtype) if is_plain else None


def _run(
    membership: Membership, operation: str, read: Tensor, written: Tensor, *arguments: Any
) -> _Outcome:
    def lend() -> tuple[list[_overlap.Buffer], list[_overlap.Buffer]]:
        return [Memory(read)], [Memory(written)]

    return _waiting.run_plain(membership.group, operation, arguments, membership.timeout, lend)


def all_reduce(membership: Membership, tensors: Sequence[Tensor], opts: Any) -> _Outcome:
    kind = len(tensors) == 1 and _type_of(tensor := tensors[0])
    if not kind or not (rule := _RULES.get(opts.reduceOp.op.value)):
        return None
    place = tensor.data_ptr()
    return _run(membership, "push_pull", tensor, tensor, place, place, tensor.numel(), kind, rule)


def broadcast(membership: Membership, tensors: Sequence[Tensor], opts: Any) -> _Outcome:
    if not (kind := len(tensors) == 1 and _type_of(tensor := tensors[0])):
        return None
    arguments = tensor.data_ptr(), tensor.numel(), kind, opts.rootRank
    return _run(membership, "broadcast", tensor, tensor, *arguments)


def _type_of_blocks(membership: Membership, block: Tensor, whole: Tensor) -> int | None:
    kind = _type_of(block)
    fits = kind == _type_of(whole) and whole.numel() == block.numel() * membership.group.size
    return kind if fits else None


def all_gather(membership: Membership, output: Tensor, input: Tensor) -> _Outcome:
    if not (kind := _type_of_blocks(membership, input, output)):
        return None
    arguments = input.data_ptr(), output.data_ptr(), input.numel(), None, kind
    return _run(membership, "all_gather", input, output, *arguments)


def reduce_scatter(membership: Membership, output: Tensor, input: Tensor, opts: Any) -> _Outcome:
    kind = _type_of_blocks(membership, output, input)
    if not kind or not (rule := _RULES.get(opts.reduceOp.op.value)):
        return None
    arguments = input.data_ptr(), output.data_ptr(), output.numel(), None, kind, rule
    return _run(membership, "reduce_scatter", input, output, *arguments)
