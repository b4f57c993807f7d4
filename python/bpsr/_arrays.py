"""Lends arrays' memory to operations, copying only where their layout demands it."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from . import _dlpack, _overlap
from ._native import Error, Rule, Type
from ._regions import Region

Array = NDArray[Any]
Order = Sequence[int]

_TYPES = {np.dtype(each.name.lower()): each for each in Type if each is not Type.BFLOAT16}
_COMPLEX_PARTS = {np.dtype(np.complex64): Type.FLOAT32, np.dtype(np.complex128): Type.FLOAT64}
_SIGN_BLIND_RULES = (Rule.SUM, Rule.PROD, Rule.BAND, Rule.BOR, Rule.BXOR)


def _view(value: Any, *, to_write: bool = False) -> Array | None:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, np.generic):
        return None
    if hasattr(value, "__dlpack__"):
        return _dlpack.output_view(value) if to_write else _dlpack.view(value)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return None


def region_of(array: Array) -> Region:
    if array.flags.forc:
        return Region(array.ctypes.data, array.nbytes)
    return Region(array.ctypes.data, array.itemsize, array.shape, array.strides)


def _refuse_unfinished(items: Sequence[Any]) -> None:
    """A list is converted at once, so it can't wait for a call that writes one of its arrays."""
    for item in items:
        if isinstance(item, list | tuple):
            _refuse_unfinished(item)
        elif isinstance(item, np.ndarray) and _overlap.is_being_written(region_of(item)):
            raise Error("the list holds an array that an earlier call is writing; wait for that")


def readable(value: Any) -> Array:
    """The value's own memory if it lends any; numbers and lists are converted."""
    array = _view(value)
    if array is None:
        if isinstance(value, list | tuple):
            _refuse_unfinished(value)
        array = np.asarray(value)
    if array.dtype.hasobject:
        raise Error(
            f"the {type(value).__name__} is not an array of plain values; convert it, or use "
            "broadcast_object or allgather_object"
        )
    return array


def _is_immutable(tensor: Any) -> bool:
    """JAX's arrays and TensorFlow's tensors say so by other protocols, though not by DLPack."""
    with contextlib.suppress(Exception):
        return memoryview(tensor).readonly
    with contextlib.suppress(Exception):
        return not tensor.__array__().flags.writeable
    return False


def writable(out: Any) -> Array:
    array = _view(out, to_write=True)
    if array is None or array.dtype.hasobject:
        raise Error(f"out is a {type(out).__name__}, but it must be an array of plain values")
    if not array.flags.writeable or (not isinstance(out, np.ndarray) and _is_immutable(out)):
        raise Error(
            f"out is a read-only {type(out).__name__}; pass an array that can be written, or use "
            "the result that the call gives without out"
        )
    if not array.flags.forc and region_of(array).overlaps_itself():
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


class Input:
    """What an operation reads: the elements as one run of aligned, native memory, in that order or
    else row-major. It is a Buffer, whose copy, if it needs one, is made as the call starts."""

    def __init__(
        self, array: Array, order: Order | None = None, apart_from: Array | None = None
    ) -> None:
        self._array = array
        self.regions = [region_of(array)]
        self.is_staged = not _is_run(array, order) or (
            apart_from is not None and np.may_share_memory(array, apart_from)
        )
        self.run = _new_run(array.shape, array.dtype, order) if self.is_staged else array

    def prepare(self, was_held: bool) -> None:
        if self.is_staged:
            np.copyto(self.run, self._array)


class Output:
    """Where an operation writes: out itself if it is such a run as Input's, or a new array."""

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
        self.regions = [] if view is None else [region_of(view)]
        self.is_staged = self.run is not view
        self._source: Array | None = None

    def start_from(self, source: Array) -> _overlap.Buffer:
        """Has it filled from source as the call starts, and gives what that reads."""
        if source.__array_interface__ == self.run.__array_interface__:
            return Input(source, dense_order(source))
        self._source, self.is_staged = source, True
        return _overlap.Deferred([region_of(source)])

    def prepare(self, was_held: bool) -> None:
        if self._source is not None:
            np.copyto(self.run, self._source)

    def finish(self) -> Any:
        if self._view is None:
            return self.run
        if self.run is not self._view:
            np.copyto(self._view, self.run)
        return self._out
