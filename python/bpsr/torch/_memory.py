"""Lends torch tensors' memory to operations, copying only where their layout demands it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _overlap
from .._layout import layout_tag
from .._native import Error, Rule, Status, Type
from .._regions import Region
from . import _streams

Conversion = Callable[[torch.Tensor], torch.Tensor]

TYPES = {
    torch.float16: Type.FLOAT16,
    torch.bfloat16: Type.BFLOAT16,
    torch.float32: Type.FLOAT32,
    torch.float64: Type.FLOAT64,
    torch.int8: Type.INT8,
    torch.uint8: Type.UINT8,
    torch.int16: Type.INT16,
    torch.int32: Type.INT32,
    torch.int64: Type.INT64,
    torch.bool: Type.BOOL,
}
_COMPLEX_PARTS = {
    torch.complex32: Type.FLOAT16,
    torch.complex64: Type.FLOAT32,
    torch.complex128: Type.FLOAT64,
}


def _element_type(dtype: torch.dtype, rule: Rule | None) -> tuple[Type, int]:
    """The type to move a dtype as, and how many of those make one element."""
    if dtype in TYPES:
        return TYPES[dtype], 1
    if dtype in _COMPLEX_PARTS and rule in (None, Rule.SUM, Rule.AVG):
        return _COMPLEX_PARTS[dtype], 2
    if rule is None:
        return Type.UINT8, dtype.itemsize
    raise Error(f"{dtype} can't be combined by {rule.name}; convert the tensor first")


def _dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, if the elements fill their memory once."""
    order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
    return order if tensor.permute(order).is_contiguous() else None


def check_movable(tensor: torch.Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not torch.strided:
        raise Error(
            f"the tensor is {tensor.layout} on {tensor.device}, but this version of bpsr moves "
            "dense tensors in host memory or on a CUDA device only",
            Status.UNSUPPORTED,
        )
    if tensor.is_cuda:
        _streams.note(tensor.device)


def own_view(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective is a wrapper with no memory of its own."""
    trigger_wait = getattr(tensor, "trigger_wait", None)
    return (tensor if trigger_wait is None else trigger_wait()).detach()


def region_of(view: torch.Tensor) -> Region:
    width = view.element_size()
    if view.is_contiguous():
        return Region(view.data_ptr(), view.numel() * width)
    return Region(view.data_ptr(), width, view.shape, [stride * width for stride in view.stride()])


def check_writable(regions: Iterable[Region]) -> None:
    if any(region.overlaps_itself() for region in regions):
        raise Error(
            "the output's elements share their memory, as an expanded tensor's do; clone() it first"
        )


class Memory:
    """A tensor as one run of memory. Pass it among submit's reads or writes, or both.

    With any_order, a dense tensor is used as it lies, and layout tells the ranks' orders apart.
    Otherwise the memory is in row-major order. rule is None if the elements are only moved.
    convert gives what the run holds in the tensor's place, of any dtype, and restore what
    write_back makes of the run. Both keep the shape, and leave their argument as it is.
    """

    def __init__(
        self,
        tensor: torch.Tensor,
        rule: Rule | None = None,
        *,
        any_order: bool = False,
        convert: Conversion | None = None,
        restore: Conversion | None = None,
    ) -> None:
        check_movable(tensor)
        self.tensor, self.dtype = tensor, tensor.dtype
        self.layout = 0
        self._convert, self._restore = convert, restore
        self._view = view = own_view(tensor)
        self.regions = [region_of(view)]
        may_copy = convert or not view.is_contiguous() or view.is_conj() or view.is_neg()
        # Asked before copying: a call that ends during the copy won't hold this one back.
        self._is_stale = bool(may_copy) and _overlap.is_being_written(self.regions[0])
        self._run = self._converted().resolve_conj().resolve_neg() if may_copy else view
        self.type, self.parts = _element_type(self._run.dtype, rule)
        self.count = tensor.numel() * self.parts
        if may_copy and not self._run.is_contiguous():
            order = _dense_order(self._run) if any_order else None
            if order is None:
                self._run = self._run.contiguous()
            else:
                self.layout = layout_tag(tensor.shape, order)
        self.address = self._run.data_ptr()
        self.is_staged = self._run is not self._view or restore is not None

    def _converted(self) -> torch.Tensor:
        return self._view if self._convert is None else self._convert(self._view)

    def elements(self) -> torch.Tensor:
        """The run of memory, as a vector."""
        return self._run.as_strided((self._run.numel(),), (1,))

    def prepare(self, was_held: bool) -> None:
        if (was_held or self._is_stale) and self._run is not self._view:
            _streams.write(self._run, self._converted())

    def write_back(self) -> torch.Tensor:
        """Gives the tensor what the operation wrote, if that went to a copy."""
        if self.is_staged:
            result = self._run if self._restore is None else self._restore(self._run)
            _streams.write(self._view, result)
        return self.tensor


def as_output(tensor: torch.Tensor, rule: Rule | None = None, **options: Any) -> Memory:
    memory = Memory(tensor, rule, **options)
    check_writable(memory.regions)
    return memory
