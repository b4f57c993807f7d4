"""torch's futures for operations in flight, and how the program reads a failure from one.

Such a future keeps only its error's text, and may hand it on to others, so every future is watched.
"""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ... import _failures
from ..._job import Handle
from ..._native import Error
from .. import _backward
from . import _threads

T = TypeVar("T")


def _first_failure(handles: Sequence[Handle[Any]]) -> BaseException | None:
    """Of handles that are done. It stands for the others', and is not read."""
    failures = [failure for handle in handles if (failure := handle.failure) is not None]
    for failure in failures[1:]:
        _failures.dismiss(failure)
    return failures[0] if failures else None


def outcome(handles: Sequence[Handle[Any]], result: T) -> T:
    """Waits for all before it raises, so that every tensor has been let go of."""
    if len(handles) > 1:
        for handle in handles:
            handle._refuse_endless_wait()
        concurrent.futures.wait(handles)
        _first_failure(handles)
    for handle in handles:
        handle.wait()
    return result


def _reading(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(method)
    def replacement(future: Any) -> Any:
        try:
            return method(future)
        except Exception as carrier:
            for error in _failures.quoted_in(carrier):
                _failures.read(error)
                carrier.__cause__ = error
            raise

    return replacement


def _noting(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What a callback raises goes into another future, or only to a log."""

    def guarded(future: Any) -> Any:
        try:
            return callback(future)
        except Exception as raised:
            for error in (raised, raised.__cause__):
                if isinstance(error, Error) and str(error) in str(raised):
                    _failures.note(error)
                    break
            raise

    return guarded


@functools.cache
def _watch_futures() -> None:
    def attaching(attach: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(attach)(lambda future, callback: attach(future, _noting(callback)))

    wrappers = {
        "wait": _reading,
        "value": _reading,
        "then": attaching,
        "add_done_callback": attaching,
    }
    for name, wrap in wrappers.items():
        setattr(torch._C.Future, name, wrap(getattr(torch._C.Future, name)))


def _watch_backward() -> threading.Event | None:
    """In a backward pass, gives an event that is set if the pass ends without an exception."""
    if not _backward.is_running():
        return None
    succeeded = threading.Event()
    _backward.after_success(succeeded.set)
    return succeeded


def run_after(handles: Sequence[Handle[Any]], task: Callable[[], object]) -> None:
    """Once all are done, on a thread that may wait for operations."""
    if rest := [handle for handle in handles if not handle.done()]:
        rest[-1].add_done_callback(lambda _: run_after(rest, task))
    else:
        _threads.run(task)


def future_of(
    handles: Sequence[Handle[Any]], result: T, tensors: Sequence[torch.Tensor]
) -> torch.futures.Future[T]:
    """Gives result, which holds those tensors, once all the handles have succeeded."""
    _watch_futures()
    backward_succeeded = _watch_backward()

    def settle(_: object) -> T:
        if (error := _first_failure(handles)) is None:
            return outcome(handles, result)
        # DDP reads its futures in C++, and raises from the backward pass.
        if backward_succeeded is not None:
            _failures.presume_read(error, unless=backward_succeeded.is_set)
        raise RuntimeError(str(error))

    # Only a future that knows its GPUs orders streams: the child's callback follows the result
    # in one of torch's, and whoever uses the child follows that.
    gpus: list[Any] = list({tensor.device for tensor in tensors if tensor.is_cuda})
    trigger: torch.futures.Future[None] = torch.futures.Future(devices=gpus)
    # C++ would take the error from set_exception for a result, and crash.
    future = trigger.then(settle)
    if all(handle.done() for handle in handles):
        trigger.set_result(None)
    else:
        run_after(handles, lambda: trigger.set_result(None))
    return future
