"""Lends arrays' memory to operations, copying only where their layout demands it."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from . import _dlpack
from ._native import Error, Rule, Type

Array = NDArray[Any]
Order = Sequence[int]

_TYPES = {np.dtype(each.name.lower()): each for each in Type if each is not Type.BFLOAT16}
_COMPLEX_PARTS = {np.dtype(np.complex64): Type.FLOAT32, np.dtype(np.complex128): Type.FLOAT64}
_SIGN_BLIND_RULES = (Rule.SUM, Rule.PROD, Rule.BAND, Rule.BOR, Rule.BXOR)


def _view(value: Any) -> Array | None:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, np.generic):
        return None
    if hasattr(value, "__dlpack__"):
        return _dlpack.view(value)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return None


def readable(value: Any) -> Array:
    """The value's own memory if it lends any; numbers and lists are converted."""
    array = _view(value)
    if array is None:
        array = np.asarray(value)
    if array.dtype.hasobject:
        raise Error(
            f"the {type(value).__name__} is not an array of plain values; convert it, or use "
            "broadcast_object or allgather_object"
        )
    return array


def writable(out: Any) -> Array:
    array = _view(out)
    if array is None or array.dtype.hasobject:
        raise Error(f"out is a {type(out).__name__}, but it must be an array of plain values")
    if not array.flags.writeable:
        raise Error("out is read-only; pass an array that can be written")
    if array.size and any(
        n > 1 and s == 0 for n, s in zip(array.shape, array.strides, strict=True)
    ):
        raise Error("out's elements share their memory; pass a copy of it")
    return array


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def element_type(dtype: np.dtype[Any], rule: Rule | None = None) -> tuple[Type, int]:
    """The type to move a dtype as, and how many of those make one element."""
    dtype = native(dtype)
    if dtype in _TYPES:
        return _TYPES[dtype], 1
    if dtype.name == "bfloat16":
        return Type.BFLOAT16, 1
    if dtype in _COMPLEX_PARTS and rule in (None, Rule.SUM, Rule.AVG):
        return _COMPLEX_PARTS[dtype], 2
    if dtype.kind == "u" and rule in _SIGN_BLIND_RULES:
        return _TYPES[np.dtype(f"i{dtype.itemsize}")], 1
    if rule is None:
        return Type.UINT8, dtype.itemsize
    raise Error(f"{dtype} can't be combined by {rule.name}; convert the array first")


def dense_order(array: Array) -> Order:
    """The dimensions from outermost to innermost; row-major unless the memory is dense."""
    if not array.flags.c_contiguous:
        order = sorted(range(array.ndim), key=lambda dimension: -array.strides[dimension])
        if array.transpose(order).flags.c_contiguous:
            return order
    return range(array.ndim)


def address(array: Array | None) -> int | None:
    return None if array is None else array.ctypes.data


def _is_run(array: Array, order: Order | None) -> bool:
    ordered = array if order is None else array.transpose(order)
    return ordered.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _new_run(shape: Sequence[int], dtype: np.dtype[Any], order: Order | None) -> Array:
    if order is None or isinstance(order, range):
        return np.empty(shape, native(dtype))
    inverse = [order.index(dimension) for dimension in range(len(order))]
    run = np.empty([shape[dimension] for dimension in order], native(dtype))
    return cast(Array, run.transpose(inverse))


def as_run(array: Array, order: Order | None = None, apart_from: Array | None = None) -> Array:
    """The elements as one run of aligned, native memory, in that order or else row-major."""
    if _is_run(array, order) and (apart_from is None or not np.may_share_memory(array, apart_from)):
        return array
    run = _new_run(array.shape, array.dtype, order)
    np.copyto(run, array)
    return run


class Output:
    """Where an operation writes: out itself if it is such a run as as_run gives, or a new array."""

    def __init__(
        self, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], order: Order | None = None
    ) -> None:
        self._out = out
        self._view = view = None if out is None else writable(out)
        if view is not None and (view.shape != shape or native(view.dtype) != native(dtype)):
            raise Error(
                f"out is {view.dtype} of shape {view.shape}, but it must be {native(dtype)} of "
                f"shape {shape}"
            )
        self.run = (
            view if view is not None and _is_run(view, order) else _new_run(shape, dtype, order)
        )

    def finish(self) -> Any:
        if self._view is None:
            return self.run
        if self.run is not self._view:
            np.copyto(self._view, self.run)
        return self._out
