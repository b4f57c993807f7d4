"""Keeps torch's CUDA streams and its allocator in step with operations.

An operation's tensors are held until the library has let go of them. Whatever is done to its result
afterwards, on the job's thread, goes in the stream that submitted it: every temporary then lives
and dies in one stream, which is all that the allocator knows. Waiting for the handle makes the
waiter's stream follow that one.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from .._handle import JobThread

# A rank has one GPU. torch's current device won't do: a program need never set it.
_own_gpu: torch.device | None = None


class Stream:
    """The calling thread's current stream on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        self.pointer: int = self._stream.cuda_stream

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if isinstance(threading.current_thread(), JobThread):
            adopt_gpu()
        # The device first, or leaving the stream would make a context on this thread's own, GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def mark(self) -> Callable[[], None]:
        device, event = self._device, self._stream.record_event()
        return lambda: torch.cuda.current_stream(device).wait_event(event)


def note(device: torch.device) -> None:
    """This rank is about to move a tensor that is there."""
    global _own_gpu
    if device.type == "cuda":
        _own_gpu = device


def adopt_gpu() -> None:
    """For bpsr's own threads, which complete futures and run the program's callbacks. With no
    device set, those would make a context on GPU 0."""
    if _own_gpu is not None:
        torch.cuda.set_device(_own_gpu)


def current() -> Stream | None:
    """None unless this rank has had a tensor on a GPU."""
    return None if _own_gpu is None else Stream(_own_gpu)


def entered(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if stream is None else stream.entered()


def of(*tensors: torch.Tensor) -> Stream | None:
    """If any is on a GPU, so that the library refuses those that aren't and crashes on none."""
    for tensor in tensors:
        if tensor.is_cuda:
            return Stream(tensor.device)
    return None


def write(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Copies into a caller's tensor, which may be another stream's and be freed at once."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.copy_(source)
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
