"""libbpsr's C interface, declared for ctypes."""

import ctypes
import enum
import math
import pathlib
from collections.abc import Mapping
from ctypes import (
    POINTER,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

FOLDER = pathlib.Path(__file__).parent / "_built"
ANY_SOURCE = NO_STEP = -1
MOST_URGENT = 2**31 - 1
MEMORY_HOST, MEMORY_CUDA = 0, 1
_SETTING_BYTES = RENDEZVOUS_BYTES = 1024


class Status(enum.IntEnum):
    """Why a call failed. bpsr_error(3) explains each."""

    __module__ = "bpsr"

    OK = 0
    PENDING = -1
    ARGUMENT = -2
    CONFIG = -3
    MISMATCH = -4
    LEFT = -5
    PEER = -6
    TIMEOUT = -7
    CANCELLED = -8
    RESOURCE = -9
    PROTOCOL = -10
    UNSUPPORTED = -11
    DEVICE = -12
    REGROUP = -13


class Type(enum.IntEnum):
    FLOAT16 = 1
    BFLOAT16 = 2
    FLOAT32 = 3
    FLOAT64 = 4
    INT8 = 5
    UINT8 = 6
    INT16 = 7
    INT32 = 8
    INT64 = 9
    BOOL = 10


class Rule(enum.IntEnum):
    """How the ranks' elements are combined."""

    __module__ = "bpsr"

    SUM = 1
    AVG = 2
    MIN = 3
    MAX = 4
    PROD = 5
    BAND = 6
    BOR = 7
    BXOR = 8


class Error(RuntimeError):
    """A failure of the job or of one operation. Its text names the cause and the remedy."""

    __module__ = "bpsr"

    late_ranks: tuple[int, ...] = ()
    """After a timeout: those that the group lacked, by its own numbers, if they are known."""

    def __init__(self, message: str, status: Status = Status.ARGUMENT) -> None:
        super().__init__(message)
        self.status = status


class CompressionInfo(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("method", c_char_p),
        ("feedback", c_int32),
        ("unscaled", c_int32),
    )


class Config(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rank", c_int32),
        ("size", c_int32),
        ("address", c_char_p),
        ("token", c_char_p),
        ("settings", POINTER(c_char_p)),
        ("external_scheduler", c_int32),
        ("ignore_environment", c_int32),
    )


class RendezvousOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("store_host", c_char_p),
        ("timeout_ms", c_uint32),
        ("is_subset", c_int32),
    )


class Info(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("machines", c_int32),
        ("servers", c_int32),
        ("embedded_servers", c_int32),
        ("reactors", c_int32),
        ("io", c_char_p),
        ("operations", c_uint64),
        ("operation_bytes", c_uint64),
        ("asynchronous", c_int32),
        ("epoch", c_uint32),
        ("machine", ctypes.c_int64),
    )


class Generation(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("step", c_int64),
        ("number", c_int32),
        ("holder", c_int32),
        ("behind", c_int32),
        ("newcomers", c_int32),
    )


class Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("priority", c_int32),
        ("gradient", c_int32),
        ("group", c_void_p),
        ("user", c_void_p),
        ("queue", c_void_p),
        ("layout", c_uint64),
        ("timeout_ms", c_uint32),
        ("memory", c_int32),
        ("stream", c_void_p),
        ("compression", c_char_p),
        ("momentum", c_float),
        ("learning_rate", c_float),
        ("loss_scale", c_float),
        ("staleness", c_uint32),
        ("transient", c_int32),
        ("timeout_from_wait", c_int32),
        ("refusal", c_char_p),
        ("blocking", c_int64),
    )


_HANDLE, _BUFFER, _COUNTS = c_void_p, c_void_p, POINTER(c_size_t)
_TENSORS = (_BUFFER, _BUFFER, c_size_t)

# Each takes the job before these, and the options and the handle after.
_OPERATIONS: dict[str, tuple[Any, ...]] = {
    "push_pull": (*_TENSORS, c_int, c_int),
    "broadcast": (_BUFFER, c_size_t, c_int, c_int),
    "barrier": (),
    "reduce": (*_TENSORS, c_int, c_int, c_int),
    "all_gather": (*_TENSORS, _COUNTS, c_int),
    "reduce_scatter": (*_TENSORS, _COUNTS, c_int, c_int),
    "gather": (*_TENSORS, _COUNTS, c_int, c_int),
    "scatter": (*_TENSORS, _COUNTS, c_int, c_int),
    "all_to_all": (*_TENSORS, _COUNTS, _COUNTS, c_int),
    "send": (_BUFFER, c_size_t, c_int, c_int, c_int64),
    "receive": (_BUFFER, c_size_t, c_int, c_int, c_int64),
    "join": (),
    "share_weights": (_BUFFER, c_size_t, c_int),
    "update_weights": (*_TENSORS, c_int),
    "get_compression_state": (POINTER(_BUFFER), POINTER(c_size_t)),
    "set_compression_state": (_BUFFER, c_size_t),
    "free_compression_state": (),
}

# The result, then the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "error": (c_char_p,),
    "version": (c_char_p,),
    "built_with": (c_int, c_char_p),
    "describe_compression": (c_int, c_char_p, POINTER(CompressionInfo)),
    "init_start": (c_int, POINTER(_HANDLE), POINTER(Config)),
    "init_wait": (c_int, _HANDLE, c_int),
    "rendezvous_create": (
        c_int,
        POINTER(_HANDLE),
        POINTER(Config),
        POINTER(RendezvousOptions),
        _BUFFER,
    ),
    "rendezvous_host": (c_int, _HANDLE, POINTER(_HANDLE), _BUFFER, _BUFFER),
    "rendezvous_join": (c_int, _HANDLE, POINTER(_HANDLE), _BUFFER),
    "rendezvous_destroy": (None, _HANDLE),
    "shutdown": (c_int, _HANDLE),
    "abort": (c_int, _HANDLE, c_char_p),
    "drop_out": (c_int, _HANDLE, c_char_p),
    "regroup_start": (c_int, _HANDLE, c_int64, POINTER(_HANDLE)),
    "get_generation": (c_int, _HANDLE, POINTER(Generation)),
    "rank": (c_int, _HANDLE),
    "size": (c_int, _HANDLE),
    "local_rank": (c_int, _HANDLE),
    "local_size": (c_int, _HANDLE),
    "get_info": (c_int, _HANDLE, POINTER(Info)),
    "get_setting": (c_int, _HANDLE, c_char_p, c_char_p),
    "take_speed": (c_int, _HANDLE, POINTER(ctypes.c_int64), POINTER(ctypes.c_uint64)),
    "group_create": (c_int, _HANDLE, POINTER(c_int), c_int, c_char_p, POINTER(_HANDLE)),
    "group_destroy": (None, _HANDLE),
    "group_abort": (c_int, _HANDLE, _HANDLE, c_char_p),
    "wait": (c_int, _HANDLE),
    "wait_for": (c_int, _HANDLE, c_int),
    "op_user": (c_void_p, _HANDLE),
    "op_peer": (c_int, _HANDLE),
    "op_late_ranks": (c_int, _HANDLE, POINTER(c_int), c_int),
    "op_start_clock": (None, _HANDLE),
    "queue_create": (c_int, POINTER(_HANDLE)),
    "queue_fd": (c_int, _HANDLE),
    "queue_reap": (c_int, _HANDLE, POINTER(_HANDLE), c_int, c_int),
    "queue_destroy": (None, _HANDLE),
} | {
    name: (c_int, _HANDLE, *arguments, POINTER(Options), POINTER(_HANDLE))
    for name, arguments in _OPERATIONS.items()
}

# The rest keep the GIL: they return at once, and taking it back can cost a whole switch interval.
_BLOCKING = {"init_start", "init_wait", "regroup_start", "shutdown", "wait_for"}
_BLOCKING |= {"rendezvous_create", "rendezvous_host", "rendezvous_join"}


def _load() -> dict[str, Any]:
    path = str(FOLDER / "libbpsr.so")
    try:
        blocking, prompt = ctypes.CDLL(path), ctypes.PyDLL(path)
    except OSError as error:
        raise ImportError(f"bpsr can't load its library ({error}); install it with pip") from None
    functions = {}
    for name, (result, *arguments) in _FUNCTIONS.items():
        functions[name] = (blocking if name in _BLOCKING else prompt)[f"bpsr_{name}"]
        functions[name].restype, functions[name].argtypes = result, arguments
    return functions


call = _load()


def last_error(status: int) -> Error:
    """For the status that a call on this thread has just given."""
    return Error(call["error"]().decode(errors="replace"), Status(status))


def check(result: int) -> int:
    if result < 0:
        raise last_error(result)
    return result


def encode(text: str | None) -> bytes | None:
    """Different texts stay different, though C would stop at a NUL."""
    if text is None:
        return None
    return text.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")


def milliseconds(timeout: float | None) -> int:
    """For the options, where 0 is the default."""
    return 0 if timeout is None else max(1, math.ceil(min(timeout * 1e3, 2**32 - 1)))


def setting(job: c_void_p | None, name: str) -> str:
    text = ctypes.create_string_buffer(_SETTING_BYTES)
    check(call["get_setting"](job, encode(name), text))
    return text.value.decode(errors="replace")


def config(settings: Mapping[str, object], **fields: Any) -> Config:
    assignments = [encode(f"{name}={value!s}") for name, value in settings.items()]
    array = (c_char_p * (len(assignments) + 1))(*assignments)
    return Config(struct_size=ctypes.sizeof(Config), settings=array, **fields)
