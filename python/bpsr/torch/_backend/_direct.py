"""Blocking collectives on plain tensors, whose memory the library can have as it is.

Tensor parallelism makes many small ones, for which the general way's objects would cost many times
the call itself. Each function gives None to leave the call to that way, which also words refusals.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled

from ... import _overlap
from ..._job import Handle
from ..._waiting import run_plain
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


def _lend(read: Tensor, written: Tensor) -> tuple[list[_overlap.Buffer], list[_overlap.Buffer]]:
    return [Memory(read)], [Memory(written)]


def all_reduce(membership: Membership, tensors: Sequence[Tensor], opts: Any) -> _Outcome:
    kind = len(tensors) == 1 and _type_of(tensor := tensors[0])
    if not kind or not (rule := _RULES.get(opts.reduceOp.op.value)):
        return None
    place = tensor.data_ptr()
    arguments = place, place, tensor.numel(), kind, rule
    return run_plain(
        membership.group, "push_pull", arguments, membership.timeout, _lend, tensor, tensor
    )


def broadcast(membership: Membership, tensors: Sequence[Tensor], opts: Any) -> _Outcome:
    if not (kind := len(tensors) == 1 and _type_of(tensor := tensors[0])):
        return None
    arguments = tensor.data_ptr(), tensor.numel(), kind, opts.rootRank
    return run_plain(
        membership.group, "broadcast", arguments, membership.timeout, _lend, tensor, tensor
    )


def _type_of_blocks(membership: Membership, block: Tensor, whole: Tensor) -> int | None:
    kind = _type_of(block)
    fits = kind == _type_of(whole) and whole.numel() == block.numel() * membership.group.size
    return kind if fits else None


def all_gather(membership: Membership, output: Tensor, input: Tensor) -> _Outcome:
    if not (kind := _type_of_blocks(membership, input, output)):
        return None
    arguments = input.data_ptr(), output.data_ptr(), input.numel(), None, kind
    return run_plain(
        membership.group, "all_gather", arguments, membership.timeout, _lend, input, output
    )


def reduce_scatter(membership: Membership, output: Tensor, input: Tensor, opts: Any) -> _Outcome:
    kind = _type_of_blocks(membership, output, input)
    if not kind or not (rule := _RULES.get(opts.reduceOp.op.value)):
        return None
    arguments = input.data_ptr(), output.data_ptr(), output.numel(), None, kind, rule
    return run_plain(
        membership.group, "reduce_scatter", arguments, membership.timeout, _lend, input, output
    )
