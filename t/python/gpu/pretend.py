"""Tensors that torch takes to be on a GPU, in the memory of the driver's double.

Their data_ptr() faults on the host, and mixing them with host tensors is an error. Their kernels
run at once on the processor, and only note the stream that they were put in. torch's autograd
engine and its futures need a real GPU, so neither runs here.
"""

import contextlib
import ctypes
import os
import threading

import torch
from torch.utils._pytree import tree_flatten, tree_map

DEVICE = torch.device("cuda", 0)
driver = None
_context = ctypes.c_void_p()
_allocations = {}  # The device address of each backing.
_thread = threading.local()


def _call(name, *arguments):
    assert driver.cuCtxPushCurrent_v2(_context) == 0
    assert getattr(driver, name)(*arguments) == 0, name
    driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


class Stream:
    """known has, for each stream, how many of its kernels come before this one's next."""

    def __init__(self, is_default=False):
        handle = ctypes.c_void_p()
        if not is_default:
            _call("cuStreamCreateWithPriority", ctypes.byref(handle), 1, 0)
        self.cuda_stream = handle.value or 0
        self.known = {self: 0}

    def record_event(self):
        return dict(self.known)

    def wait_event(self, event):
        for stream, count in event.items():
            self.known[stream] = max(self.known.get(stream, 0), count)

    @contextlib.contextmanager
    def held(self):
        """Whatever the library is asked to put after this stream waits until the end."""
        gate = threading.Event()
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gate.wait())
        _call("cuLaunchHostFunc", ctypes.c_void_p(self.cuda_stream), self._callback, None)
        try:
            yield
        finally:
            gate.set()


_default = Stream(is_default=True)
_last_writes = {}


def current_stream(device=None):
    return getattr(_thread, "stream", _default)


@contextlib.contextmanager
def use_stream(stream):
    before, _thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = before


def device_set():
    """What the calling thread has set for good, or None."""
    return getattr(_thread, "device", None)


def _base(host):
    return host.untyped_storage().data_ptr()


def _on_device(host):
    if _base(host) in _allocations or host.numel() == 0:
        return host
    size, address = host.untyped_storage().nbytes(), ctypes.c_uint64()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    backing = driver.double_backing(address)
    ctypes.memmove(backing, _base(host), size)
    _allocations[backing] = address.value
    memory = torch.frombuffer((ctypes.c_char * size).from_address(backing), dtype=host.dtype)
    return memory.as_strided(host.shape, host.stride(), host.storage_offset())


def _note_kernel(used, written):
    stream = current_stream()
    for tensor in used:
        writer, count = _last_writes.get(_base(tensor.host), (stream, 0))
        assert stream.known.get(writer, 0) >= count, "a stream used a tensor without waiting for it"
    stream.known[stream] += 1
    for tensor in written:
        if tensor.host.numel():
            _last_writes[_base(tensor.host)] = stream, stream.known[stream]


class Tensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        host = _on_device(host)
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"pretend.Tensor({self.host})"

    def data_ptr(self):
        base = _base(self.host)
        return _allocations[base] + self.host.data_ptr() - base if self.host.numel() else 0

    def untyped_storage(self):
        return self.host.untyped_storage()

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function.namespace == "c10d":
            on_gpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
            return function.redispatch(on_gpu, *arguments, **keywords)
        given = [each for each in tree_flatten((arguments, keywords))[0] if torch.is_tensor(each)]
        ours = [each for each in given if isinstance(each, Tensor)]
        if function is not torch.ops.aten.copy_.default:
            assert all(isinstance(each, Tensor) or each.dim() == 0 for each in given), function
        device = keywords.get("device") or DEVICE
        if device.type == "cuda" and "device" in keywords:
            keywords["device"] = torch.device("cpu")
        plain = tree_map(lambda x: x.host if isinstance(x, Tensor) else x, (arguments, keywords))
        with torch.inference_mode(False):
            result = function(*plain[0], **plain[1])
        if function._schema.is_mutable:
            _note_kernel(ours, [each for each in ours if each is arguments[0]])
            return arguments[0]
        if device.type == "cuda":
            result = tree_map(lambda x: Tensor(x) if torch.is_tensor(x) else x, result)
        if not function.is_view and "empty" not in str(function):
            _note_kernel(ours, [x for x in tree_flatten(result)[0] if isinstance(x, Tensor)])
        return result


def cuda(host):
    tensor = Tensor(host.clone())
    _note_kernel([], [tensor])
    return tensor


def _making_on_device(factory):
    def make(*arguments, device=None, **keywords):
        if device is not None and torch.device(device).type == "cuda":
            return cuda(factory(*arguments, **keywords))
        return factory(*arguments, device=device, **keywords)

    return make


def install(gpu):
    """In a rank. The library's own dlopen then finds the double by its name."""
    global driver
    driver = ctypes.CDLL(os.path.join(os.environ["TEST_DOUBLES"], "libcuda.so.1"))
    driver.double_backing.restype = ctypes.c_void_p
    device = ctypes.c_int()
    assert driver.cuInit(0) == driver.cuDeviceGet(ctypes.byref(device), gpu) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(_context), device) == 0
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_stream, torch.cuda.stream = current_stream, use_stream
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.set_device = lambda device: setattr(_thread, "device", device)
    torch.cuda.device = lambda device: contextlib.nullcontext()
    torch.zeros, torch.empty_strided = map(_making_on_device, (torch.zeros, torch.empty_strided))


# Before the double is loaded, or CUDA's runtime would take it for a driver.
torch._C._ensureCUDADeviceGuardSet()
