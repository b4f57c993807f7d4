"""All-reduce of sparse tensors: the ranks exchange their entries, and each adds them up."""

import concurrent.futures
import dataclasses
from typing import Any

import torch

from ..._job import Handle, block_counts
from ..._native import Error, Rule, Status, Type
from .. import _streams
from .._memory import Memory
from . import _threads
from ._collectives import Call, rule_of, tag_of


def _start_gather(call: Call, own: torch.Tensor, rows: list[int]) -> tuple[Handle[None], Memory]:
    source = Memory(own)
    target = Memory(own.new_empty((sum(rows), *own.shape[1:])))
    width = own.shape[1:].numel() * source.parts
    counts = block_counts([count * width for count in rows])
    arguments = (source.address, target.address, source.count, counts, source.type)
    return call.submit("all_gather", *arguments, reads=source, writes=[target]), target


def _sum(call: Call, own: torch.Tensor, rows: list[int]) -> torch.Tensor:
    gathers = [_start_gather(call, part, rows) for part in (own.indices().t(), own.values())]
    for handle, _ in gathers:
        handle.wait()
    indices, values = (memory.tensor for _, memory in gathers)
    # The indices come from other processes, and torch trusts those that it isn't told to check.
    total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=True)
    return total.coalesce()


def all_reduce(call: Call, tensor: torch.Tensor, op: Any, later_name: str) -> Handle[None]:
    """The entries can move only once their numbers are known, so they go under later_name."""
    with call.checking():
        rule, scale = rule_of(op)
        averages = rule == Rule.AVG and (tensor.is_floating_point() or tensor.is_complex())
        if tensor.device.type not in ("cpu", "cuda") or not (rule == Rule.SUM or averages):
            raise Error(
                f"bpsr can't combine sparse {tensor.dtype} on {tensor.device} by {rule.name}; "
                "use SUM, or make the tensor dense",
                Status.UNSUPPORTED,
            )
        own = (tensor.detach() if scale is None else scale(tensor)).coalesce()
        count = Memory(torch.tensor([len(own.values())], device="cpu"))
        counts = Memory(count.tensor.new_empty(call.group.size))
    layout = tag_of((tuple(own.shape), own.sparse_dim(), own.dtype, rule.name))
    arguments = (count.address, counts.address, 1, None, Type.INT64)
    counting = call.submit("all_gather", *arguments, reads=count, writes=[counts], layout=layout)
    done: Handle[None] = Handle()
    stream = _streams.of(tensor)

    def finish(counted: concurrent.futures.Future[None]) -> None:
        try:
            counted.result()
            later = dataclasses.replace(call, name=later_name)
            with _streams.entered(stream):
                total = _sum(later, own, counts.tensor.tolist())
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(total / call.group.size if averages else total)
            done._follow = None if stream is None else stream.mark()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    counting.add_done_callback(lambda counted: _threads.run(lambda: finish(counted)))
    return done
