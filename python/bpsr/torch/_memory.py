"""Lends torch tensors' memory to operations, copying only where their layout demands it."""

import torch

from .._layout import layout_tag
from .._native import Error, Rule, Status, Type
from . import _streams

_TYPES = {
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
    if dtype in _TYPES:
        return _TYPES[dtype], 1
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
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise Error(
            f"the tensor is {tensor.layout} on {tensor.device}, but this version of bpsr moves "
            "dense tensors in host memory or on a CUDA device only",
            Status.UNSUPPORTED,
        )
    _streams.note(tensor.device)


class Memory:
    """A tensor as one run of memory. Pass it as submit's keep.

    With any_order, a dense tensor is used as it lies, and layout tells the ranks' orders apart.
    Otherwise the memory is in row-major order. rule is None if the elements are only moved.
    """

    def __init__(
        self, tensor: torch.Tensor, rule: Rule | None = None, *, any_order: bool = False
    ) -> None:
        check_movable(tensor)
        self.tensor = tensor
        self.type, self.parts = _element_type(tensor.dtype, rule)
        self.count = tensor.numel() * self.parts
        self.layout = 0
        # The result of a functional collective is a wrapper with no memory of its own.
        trigger_wait = getattr(tensor, "trigger_wait", None)
        self._view = (tensor if trigger_wait is None else trigger_wait()).detach()
        self._run = self._view.resolve_conj().resolve_neg()
        if not self._run.is_contiguous():
            order = _dense_order(self._run) if any_order else None
            if order is None:
                self._run = self._run.contiguous()
            else:
                self.layout = layout_tag(tensor.shape, order)
        self.address = self._run.data_ptr()

    def elements(self) -> torch.Tensor:
        """The run of memory, as a vector."""
        return self._run.as_strided((self._run.numel(),), (1,))

    def write_back(self) -> torch.Tensor:
        """Gives the tensor what the operation wrote, if that went to a copy."""
        if self._run is not self._view:
            _streams.write(self._view, self._run)
        return self.tensor
