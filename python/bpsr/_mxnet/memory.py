"""Lends NDArrays' memory to operations that work in place."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

from .._arrays import Array
from .._frameworks import lists


def view(array: Any) -> Array:
    """A dense host array's memory, once MXNet's engine is done with it."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    pointer = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
    # This reorders an array in one of MKL-DNN's layouts, and waits for that.
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer)))
    length = array.size * np.dtype(array.dtype).itemsize
    memory = (ctypes.c_char * length).from_address(pointer.value or 0)
    memory.__dict__["owner"] = array
    viewed: Array = np.ndarray(array.shape, array.dtype, memory)
    return viewed


def on_host(array: Any) -> Any:
    """The array itself, or a dense copy in host memory."""
    if not isinstance(array, mx.nd.NDArray):
        raise ValueError(f"the tensor is a {type(array).__name__}; pass an NDArray")
    if array.stype != "default":
        array = array.tostype("default")
    return array if array.context.device_type.startswith("cpu") else array.as_in_context(mx.cpu())


def write_back(host: Any, array: Any) -> None:
    if host is not array:
        (host if array.stype == "default" else host.tostype(array.stype)).copyto(array)


def in_place(
    arrays: Sequence[Any],
    labels: Sequence[str],
    operate: Callable[[list[lists.Entry]], object],
) -> None:
    """operate gets an entry for each array, whose result then is the array's value."""

    def entry(host: Any, label: str) -> lists.Entry:
        def lend() -> lists.Loan:
            memory = view(host)
            return memory, memory

        form = lists.describe(host.dtype, host.shape)
        return lists.Entry(label, form, lend)

    hosts = [on_host(array) for array in arrays]
    operate(list(map(entry, hosts, labels)))
    for host, array in zip(hosts, arrays, strict=True):
        write_back(host, array)
