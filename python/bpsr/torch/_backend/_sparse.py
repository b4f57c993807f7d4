"""All-reduce of sparse tensors: the ranks exchange their entries, and each adds them up."""

import dataclasses
from typing import Any

import torch

from ... import _overlap
from ..._group import block_counts
from ..._job import Handle
from ..._native import Error, Rule, Status, Type
from ..._regions import Region
from .. import _sparse_sums, _streams
from .._memory import Conversion, Memory, region_of
from ._collectives import Call, rule_of, tag_of
from ._futures import outcome, run_after


def _start_gather(call: Call, own: torch.Tensor, rows: list[int]) -> tuple[Handle[None], Memory]:
    source = Memory(own)
    target = Memory(own.new_empty((sum(rows), *own.shape[1:])))
    width = own.shape[1:].numel() * source.parts
    counts = block_counts([count * width for count in rows])
    arguments = (source.address, target.address, source.count, counts, source.type)
    return call.submit("all_gather", *arguments, reads=source, writes=[target]), target


class _Entries:
    """A Buffer: a sparse tensor's entries, copied as the call starts, and their number."""

    is_staged = True

    def __init__(self, tensor: torch.Tensor, scale: Conversion | None) -> None:
        self._tensor, self._scale = tensor, scale
        self._stream = _streams.of(tensor)
        self.count = Memory(torch.zeros(1, dtype=torch.int64, device="cpu"))
        # A result replaces the tensor's memory, so a byte of the tensor itself stands for that.
        self.regions = [Region(tensor._cdata, 1)]
        if not _overlap.is_being_written(self.regions[0]):
            self.regions += [region_of(tensor._indices()), region_of(tensor._values())]

    def prepare(self, was_held: bool) -> None:
        tensor = self._tensor.detach()
        with _streams.entered(self._stream):
            scaled = tensor if self._scale is None else self._scale(tensor)
            self.indices, self.values = _sparse_sums.entries(scaled)
        _streams.write(self.count.tensor, torch.tensor([len(self.values)], device="cpu"))


def all_reduce(call: Call, tensor: torch.Tensor, op: Any, later_name: str) -> Handle[None]:
    """The entries can move only once their numbers are known, so they go under later_name."""
    with call.checking():
        rule, scale = rule_of(op)
        if tensor.device.type not in ("cpu", "cuda") or rule not in (Rule.SUM, Rule.AVG):
            raise Error(
                f"bpsr can't combine sparse {tensor.dtype} on {tensor.device} by {rule.name}; "
                "use SUM, or make the tensor dense",
                Status.UNSUPPORTED,
            )
        own = _Entries(tensor, scale)
        counts = Memory(own.count.tensor.new_empty(call.group.size))
    stream = _streams.of(tensor)
    counting = call.group.submit(
        "all_gather",
        *(own.count.address, counts.address, 1, None, Type.INT64),
        finish=counts.tensor.tolist,
        reads=[own],
        writes=[own],
        name=call.name,
        transient=call.transient,
        timeout=call.timeout,
        layout=tag_of((tuple(tensor.shape), tensor.sparse_dim(), tensor.dtype, rule.name)),
    )
    done: Handle[None] = call.track(Handle())
    _overlap.hold(done, [], [own])
    later = dataclasses.replace(call, name=later_name, transient=True)

    def gather(_: object) -> None:
        try:
            rows = counting.wait()
            with _streams.entered(stream):
                parts = [_start_gather(later, part, rows) for part in (own.indices.t(), own.values)]
        except Exception as error:
            done.set_exception(error)
            return
        handles, gathered = [handle for handle, _ in parts], [each.tensor for _, each in parts]
        run_after(handles, lambda: add_up(handles, gathered))

    def add_up(handles: list[Handle[None]], gathered: list[torch.Tensor]) -> None:
        try:
            divisor = call.group.size if rule == Rule.AVG else 1
            with _streams.entered(stream):
                indices, values = outcome(handles, gathered)
                total = _sparse_sums.total(indices.t(), values, tensor.shape, divisor)
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(total.to(tensor.dtype))
            done._follow = None if stream is None else stream.mark()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    counting.add_done_callback(gather)
    return done
