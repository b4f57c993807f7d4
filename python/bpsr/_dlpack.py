"""Views a DLPack tensor as a NumPy array.

numpy.from_dlpack refuses bfloat16, and for older producers it gives read-only views.
"""

import ctypes
import importlib
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._native import Error, Status

_HOST_DEVICES = (1, 3, 11)  # Plain memory, and that pinned by CUDA or ROCm.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY_OR_COPIED = 0b11


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Our own prototypes, since those of ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Loan:
    """The base of a view. The capsule is never consumed, so dropping it releases the tensor."""

    def __init__(self, capsule: object, interface: dict[str, Any]) -> None:
        self.capsule = capsule
        self.__array_interface__ = interface


def _dtype(tensor: _Tensor) -> np.dtype[Any]:
    kind = _KINDS.get(tensor.code)
    if kind is None or tensor.lanes != 1 or (kind, tensor.bits) == ("complex", 32):
        raise Error(
            f"DLPack's type {tensor.code} of {tensor.bits} bits is not one of bpsr's; "
            "convert the tensor, or view it as uint8",
            Status.UNSUPPORTED,
        )
    if kind == "bfloat":
        importlib.import_module("ml_dtypes")  # It teaches NumPy the name; few programs need it.
    return np.dtype(kind if kind == "bool" else f"{kind}{tensor.bits}")


def _export(producer: Any) -> object:
    if producer.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise Error("the tensor is on a device; copy it to host memory first", Status.UNSUPPORTED)
    # torch exports such a view's memory without its sign.
    if hasattr(producer, "is_neg") and producer.is_neg():
        raise Error("the tensor is a lazily negated view; call resolve_neg() on it first")
    try:
        return producer.__dlpack__(max_version=(1, 0))
    except TypeError:
        return producer.__dlpack__()


def output_view(producer: Any) -> NDArray[Any]:
    """A capsule without a version can't say "read-only", so there the tensor must show otherwise
    that it can be changed."""
    try:
        is_mutable = not memoryview(producer).readonly
    except Exception:
        is_mutable = hasattr(producer, "__setitem__")
    return view(producer, is_mutable=is_mutable)


def view(producer: Any, *, is_mutable: bool = True) -> NDArray[Any]:
    try:
        capsule = _export(producer)
    except BufferError as error:
        raise Error(f"the tensor can't lend its memory: {error}") from error
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        tensor, read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY_OR_COPIED)
    else:
        tensor, read_only = _Tensor.from_address(address), not is_mutable
    dtype = _dtype(tensor)
    shape = tuple(tensor.shape[i] for i in range(tensor.ndim))
    if 0 in shape:
        empty = np.empty(shape, dtype)
        empty.flags.writeable = not read_only
        return empty
    if tensor.data is None:
        raise Error("the tensor has no memory of its own; pass a plain tensor")
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": f"|V{dtype.itemsize}",
        "data": (tensor.data + tensor.byte_offset, read_only),
    }
    if tensor.strides:
        interface["strides"] = tuple(tensor.strides[i] * dtype.itemsize for i in range(tensor.ndim))
    return np.asarray(_Loan(capsule, interface)).view(dtype)
