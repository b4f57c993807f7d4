"""torch's collectives on dense tensors, each as one operation of the library's."""

import contextlib
import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..._group import block_counts
from ..._job import Group, Handle
from ..._native import Error, Rule, Status
from ..._regions import Region
from .. import _streams
from .._memory import Conversion, Memory, as_output, check_writable, own_view, region_of
from . import _gradients, _posted
from ._packing import Packed

T = TypeVar("T")

# One tensor that is divided evenly among the ranks, or a tensor for each.
Blocks = Tensor | Sequence[Tensor]

RULES = {
    ReduceOp.SUM: Rule.SUM,
    ReduceOp.PREMUL_SUM: Rule.SUM,
    ReduceOp.AVG: Rule.AVG,
    ReduceOp.MIN: Rule.MIN,
    ReduceOp.MAX: Rule.MAX,
    ReduceOp.PRODUCT: Rule.PROD,
    ReduceOp.BAND: Rule.BAND,
    ReduceOp.BOR: Rule.BOR,
    ReduceOp.BXOR: Rule.BXOR,
}


@dataclasses.dataclass
class Call:
    """Where and how a collective is submitted."""

    group: Group
    name: str | None
    timeout: float
    in_flight: set[Handle[Any]]
    """It is among these until it is done."""
    transient: bool = False
    blocks: bool = False
    """The caller waits for it next."""

    def track(self, handle: Handle[T]) -> Handle[T]:
        if not handle.done():
            self.in_flight.add(handle)
            handle.add_done_callback(self.in_flight.discard)
        return handle

    def checking(self) -> contextlib.AbstractContextManager[None]:
        return self.group.counting_refusals("push_pull", self.name, transient=self.transient)

    def submit(
        self,
        operation: str,
        *arguments: Any,
        reads: Memory | None = None,
        writes: Sequence[Memory] = (),
        packed_from: Sequence[Memory] = (),
        **options: Any,
    ) -> Handle[None]:
        """packed_from are those whose runs reads was made of."""

        def finish() -> None:
            for memory in writes:
                memory.write_back()

        inputs = [*packed_from, reads] if reads else []
        _posted.start_clocks(inputs, writes)
        handle = self.group.submit(
            operation,
            *arguments,
            finish=finish,
            reads=inputs,
            writes=writes,
            name=self.name,
            transient=self.transient,
            timeout=self.timeout,
            blocks=self.blocks,
            stream=_streams.of(*[memory.tensor for memory in (reads, *writes) if memory]),
            **options,
        )
        return self.track(handle)


def tag_of(description: object) -> int:
    """A layout tag, for what the ranks must agree on and the library can't see."""
    return 1 + zlib.crc32(repr(description).encode())


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise Error(f"bpsr takes one tensor from each rank, not {len(items)}; call once for each")
    return items[0]


def rule_of(op: Any) -> tuple[Rule, Conversion | None]:
    """The rule, and what to do to each input first."""
    kind = getattr(op, "op", op)
    if (rule := RULES.get(kind)) is None:
        raise Error(f"bpsr has no reduce op {kind}; use one that Gloo has", Status.UNSUPPORTED)
    if rule is not Rule.SUM or kind != ReduceOp.PREMUL_SUM:
        return rule, None
    # Older versions of torch show the factor only to pickle.
    factor = op.__getstate__()[1]
    if isinstance(factor, Tensor):
        factor = factor.detach().reshape(())

    def scale(tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise Error(f"PREMUL_SUM can't scale {tensor.dtype}; give floating-point tensors")
        # A wider factor promotes a 0-dimensional tensor, whose sum would then overrun its memory.
        wide = _widened(tensor)
        return wide.mul(factor).to(wide.dtype)

    return Rule.SUM, scale


def _widened(tensor: Tensor) -> Tensor:
    """A term of a pre-multiplied sum can lie outside float16's range though the sum doesn't."""
    wider = {torch.float16: torch.float32, torch.complex32: torch.complex64}
    return tensor.to(wider.get(tensor.dtype, tensor.dtype))


def _refuse_chains(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """The calls that were coalesced run as one, so none can use what another writes."""
    uses = [(region_of(own_view(t)), i, True) for i, t in enumerate(outputs)]
    uses += [(region_of(own_view(t)), i, False) for i, t in enumerate(inputs)]
    open_uses: list[tuple[Region, int, bool]] = []
    for region, number, writes in sorted(uses, key=lambda use: use[0].start):
        open_uses = [use for use in open_uses if use[0].end > region.start]
        for other, its_number, it_writes in open_uses:
            if its_number != number and (writes or it_writes) and region.overlaps(other):
                raise Error(
                    "two of the coalesced calls share memory that one of them writes; make them "
                    "separately"
                )
        open_uses.append((region, number, writes))


def _check_dtypes(one: Memory, other: Memory) -> None:
    if one.dtype != other.dtype:
        raise Error(f"input and output must have one dtype, not {one.dtype} and {other.dtype}")


def _pack_blocks(
    call: Call,
    blocks: Sequence[Tensor],
    rule: Rule | None,
    fill: bool,
    convert: Conversion | None = None,
) -> Packed:
    if len(blocks) != call.group.size:
        raise Error(
            f"the list has {len(blocks)} tensors; give one for each of {call.group.size} ranks"
        )
    return Packed(blocks, rule, fill=fill, convert=convert)


def _all_blocks(
    call: Call,
    blocks: Blocks,
    own: Memory,
    rule: Rule | None = None,
    *,
    fill: bool,
    convert: Conversion | None = None,
) -> tuple[Memory, Any]:
    """The memory of every rank's block and their counts, given that this rank's is like own."""
    if isinstance(blocks, Tensor):
        memory = Memory(blocks, rule, convert=convert) if fill else as_output(blocks, rule)
        counts = None
        given, needed = blocks.numel(), own.tensor.numel() * call.group.size
        what = "the tensor of all ranks' blocks"
    else:
        memory = _pack_blocks(call, blocks, rule, fill, convert)
        counts = memory.counts if len(set(memory.counts)) > 1 else None
        given, needed = blocks[call.group.rank].numel(), own.tensor.numel()
        what = "this rank's tensor in the list"
    _check_dtypes(own, memory)
    if given != needed:
        raise Error(f"{what} has {given} elements, but it must have {needed}")
    return memory, block_counts(counts)


def _rows(call: Call, wholes: Sequence[Memory], blocks: Sequence[Tensor]) -> list[Tensor]:
    """Rank 0's block of every whole, then rank 1's, and so on."""
    size = call.group.size
    if [w.tensor.numel() for w in wholes] != [block.numel() * size for block in blocks]:
        raise Error(f"each tensor of all ranks' blocks must be {size} times the size of its block")
    tables = [w.elements().view(size, b.numel()) for w, b in zip(wholes, blocks, strict=True)]
    return [table[rank] for rank in range(size) for table in tables]


def _sizes_tag(tensors: Sequence[Tensor]) -> int:
    return tag_of([tensor.numel() for tensor in tensors])


def broadcast(call: Call, tensors: Sequence[Tensor], root: int) -> Handle[None]:
    with call.checking():
        is_root = call.group.rank == root
        memory = (Memory if is_root else as_output)(only(tensors))
    arguments = (memory.address, memory.count, memory.type, root)
    if is_root:
        return call.submit("broadcast", *arguments, reads=memory)
    return call.submit("broadcast", *arguments, writes=[memory])


def reduce(call: Call, tensors: Sequence[Tensor], op: Any, root: int | None) -> Handle[None]:
    """To every rank if root is None."""
    with call.checking():
        rule, scale = rule_of(op)
        receives = root in (None, call.group.rank)
        lend = as_output if receives else Memory
        memory = lend(only(tensors), rule, any_order=scale is None, convert=scale)
    arguments = (memory.address, memory.address if receives else None, memory.count, memory.type)
    return call.submit(
        *(("push_pull", *arguments, rule) if root is None else ("reduce", *arguments, rule, root)),
        reads=memory,
        writes=[memory] if receives else [],
        layout=memory.layout,
        **_gradients.options(),
    )


def all_reduce_many(call: Call, tensors: Sequence[Tensor], op: Any) -> Handle[None]:
    if len(tensors) == 1:
        return reduce(call, tensors, op, None)
    with call.checking():
        rule, scale = rule_of(op)
        memory = Packed(tensors, rule, fill=True, convert=scale)
        check_writable(memory.regions)
    arguments = (memory.address, memory.address, memory.count, memory.type, rule)
    layout = _sizes_tag(tensors)
    return call.submit("push_pull", *arguments, reads=memory, writes=[memory], layout=layout)


def all_gather(call: Call, outputs: Sequence[Blocks], inputs: Sequence[Tensor]) -> Handle[None]:
    with call.checking():
        source = Memory(only(inputs))
        target, counts = _all_blocks(call, only(outputs), source, fill=False)
    arguments = (source.address, target.address, source.count, counts, source.type)
    return call.submit("all_gather", *arguments, reads=source, writes=[target])


def _all_gather_packed(
    call: Call, source: Packed, target: Packed, layout: int, wholes: Sequence[Memory] = ()
) -> Handle[None]:
    arguments = (source.address, target.address, source.count, None, source.type)
    writes = [target, *wholes]
    return call.submit("all_gather", *arguments, reads=source, writes=writes, layout=layout)


def all_gather_many(
    call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Handle[None]:
    """outputs has a tensor of all ranks' blocks for each input."""
    if len(inputs) == 1:
        return all_gather(call, outputs, inputs)
    with call.checking():
        wholes = [as_output(output) for output in outputs]
        source = Packed(inputs, fill=True)
        target = Packed(_rows(call, wholes, inputs), fill=False)
        _check_dtypes(source, target)
        _refuse_chains(outputs, inputs)
    return _all_gather_packed(call, source, target, _sizes_tag(inputs), wholes)


def all_gather_lists(
    call: Call, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Handle[None]:
    """outputs has a list like inputs for each rank."""
    with call.checking():
        sizes = [tensor.numel() for tensor in inputs]
        if [[tensor.numel() for tensor in row] for row in outputs] != [sizes] * call.group.size:
            raise Error("the output must have, for each rank, a list of the inputs' sizes")
        source = Packed(inputs, fill=True)
        target = Packed([tensor for row in outputs for tensor in row], fill=False)
        _check_dtypes(source, target)
    return _all_gather_packed(call, source, target, _sizes_tag(inputs))


def reduce_scatter(
    call: Call, outputs: Sequence[Tensor], inputs: Sequence[Blocks], op: Any
) -> Handle[None]:
    with call.checking():
        rule, scale = rule_of(op)
        target = as_output(only(outputs), rule, convert=scale and _widened)
        source, counts = _all_blocks(call, only(inputs), target, rule, fill=True, convert=scale)
    arguments = (source.address, target.address, target.count, counts, target.type, rule)
    coding = _gradients.options()
    return call.submit("reduce_scatter", *arguments, reads=source, writes=[target], **coding)


def reduce_scatter_many(
    call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any
) -> Handle[None]:
    if len(outputs) == 1:
        return reduce_scatter(call, outputs, inputs, op)
    with call.checking():
        rule, scale = rule_of(op)
        wholes = [Memory(tensor) for tensor in inputs]
        source = Packed(_rows(call, wholes, outputs), rule, fill=True, convert=scale)
        target = Packed(outputs, rule, fill=False, convert=scale and _widened)
        _check_dtypes(source, target)
        _refuse_chains(outputs, inputs)
    arguments = (source.address, target.address, target.count, None, target.type, rule)
    layout = _sizes_tag(outputs)
    return call.submit(
        "reduce_scatter",
        *arguments,
        reads=source,
        writes=[target],
        packed_from=wholes,
        layout=layout,
    )


def gather(
    call: Call, outputs: Sequence[Blocks], inputs: Sequence[Tensor], root: int
) -> Handle[None]:
    address, counts, writes = None, None, []
    with call.checking():
        source = Memory(only(inputs))
        if call.group.rank == root:
            target, counts = _all_blocks(call, only(outputs), source, fill=False)
            address, writes = target.address, [target]
    arguments = (source.address, address, source.count, counts, source.type, root)
    return call.submit("gather", *arguments, reads=source, writes=writes)


def scatter(
    call: Call, outputs: Sequence[Tensor], inputs: Sequence[Blocks], root: int
) -> Handle[None]:
    address, counts, source = None, None, None
    with call.checking():
        target = as_output(only(outputs))
        if call.group.rank == root:
            source, counts = _all_blocks(call, only(inputs), target, fill=True)
            address = source.address
    arguments = (address, target.address, target.count, counts, target.type, root)
    return call.submit("scatter", *arguments, reads=source, writes=[target])


def _exchange(
    call: Call, source: Memory, sent: Sequence[int], target: Memory, received: Sequence[int]
) -> Handle[None]:
    counts = (block_counts(sent), block_counts(received))
    arguments = (source.address, target.address, 0, *counts, source.type)
    return call.submit("all_to_all", *arguments, reads=source, writes=[target])


def all_to_all(call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Handle[None]:
    with call.checking():
        source = _pack_blocks(call, inputs, None, fill=True)
        target = _pack_blocks(call, outputs, None, fill=False)
        _check_dtypes(source, target)
    return _exchange(call, source, source.counts, target, target.counts)


def _split_counts(call: Call, memory: Memory, splits: Sequence[int]) -> list[int]:
    size, shape = call.group.size, memory.tensor.shape
    rows = shape[0] if shape else 1
    splits = list(splits) or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise Error(
            f"the splits {splits} don't divide {rows} rows among {size} ranks; give a size for "
            "each rank, and make them add up"
        )
    return [split * math.prod(shape[1:]) * memory.parts for split in splits]


def all_to_all_single(
    call: Call,
    output: Tensor,
    input: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
) -> Handle[None]:
    with call.checking():
        source, target = Memory(input), as_output(output)
        _check_dtypes(source, target)
        sent = _split_counts(call, source, input_splits)
        received = _split_counts(call, target, output_splits)
        if -input.nbytes < source.address - target.address < output.nbytes:
            source = Memory(input, convert=torch.clone)
    return _exchange(call, source, sent, target, received)


def message(
    call: Call, operation: str, tensors: Sequence[Tensor], peer: int, tag: int
) -> Handle[None]:
    """operation is "send" or "receive"."""
    with call.group.counting_refusals(operation, peer=peer, tag=tag):
        memory = (Memory if operation == "send" else as_output)(only(tensors))
    arguments = (memory.address, memory.count, memory.type, peer, tag)
    if operation == "send":
        handle = call.submit(operation, *arguments, reads=memory, timeout_from_wait=True)
    else:
        handle = call.submit(operation, *arguments, writes=[memory], timeout_from_wait=True)
    _posted.add(handle, memory.regions[0], is_written=operation != "send")
    return handle
