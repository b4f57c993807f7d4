"""torch's view of operations in flight."""

import concurrent.futures
import contextlib
import datetime
import threading
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..._job import Handle
from ..._native import Error, Status
from . import _order, _threads

T = TypeVar("T")


def _outcome(handles: Sequence[Handle[Any]], result: T) -> T:
    for handle in handles:
        handle.wait()
    return result


def _complete_after(handles: Sequence[Handle[Any]], trigger: torch.futures.Future[None]) -> None:
    if rest := [handle for handle in handles if not handle.done()]:
        rest[-1].add_done_callback(lambda _: _complete_after(rest, trigger))
    else:
        _threads.run(lambda: trigger.set_result(None))


def future_of(
    handles: Sequence[Handle[Any]], result: T, tensors: Sequence[torch.Tensor]
) -> torch.futures.Future[T]:
    """Gives result, which holds those tensors, once all the handles have succeeded."""
    # Only a future that knows its GPUs orders streams: the child's callback follows the result
    # in one of torch's, and whoever uses the child follows that.
    gpus: list[Any] = list({tensor.device for tensor in tensors if tensor.is_cuda})
    trigger: torch.futures.Future[None] = torch.futures.Future(devices=gpus)
    # C++ would take the error from set_exception for a result, and crash.
    future = trigger.then(lambda _: _outcome(handles, result))
    if all(handle.done() for handle in handles):
        trigger.set_result(None)
    else:
        _complete_after(handles, trigger)
    return future


class Work(dist.Work):
    def __init__(
        self,
        handles: Sequence[Handle[Any]],
        tensors: Sequence[torch.Tensor],
        order: _order.Order | None = None,
    ) -> None:
        super().__init__()
        self.handles = handles
        self.tensors = list(tensors)
        self._order = order
        self._future: torch.futures.Future[Any] | None = None
        self._lock = threading.Lock()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        # To torch, zero means no limit.
        seconds = max(timeout.total_seconds(), 0) if timeout else 0
        deadline = time.monotonic() + seconds
        try:
            # All of them before any error is raised, so that every tensor has been let go of.
            for handle in self.handles:
                with contextlib.suppress(Error):
                    handle.wait(deadline - time.monotonic() if seconds else None)
        except concurrent.futures.TimeoutError:
            raise Error(
                f"the wait timed out after {seconds:g} s; the operation goes on and still uses its "
                "tensors, so wait again or destroy the process group",
                Status.TIMEOUT,
            ) from None
        _outcome(self.handles, self.tensors)
        if self._future is not None:
            self._future.wait()
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            if self._future is None:
                self._future = future_of(self.handles, self.tensors, self.tensors)
                if self._order is not None:
                    _order.govern(self._future, self._order)
            return self._future

    def is_completed(self) -> bool:
        return all(handle.done() for handle in self.handles)

    def exception(self) -> BaseException | None:
        errors = (handle.exception() for handle in self.handles if handle.done())
        return next(filter(None, errors), None)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.tensors

    def synchronize(self) -> None:
        """Orders the current CUDA stream after the result, for which the host has to wait."""
        if any(tensor.is_cuda for tensor in self.tensors):
            self.wait()

    def source_rank(self) -> int:
        self.wait()
        peer = self.handles[0].peer if self.handles else None
        if peer is None:
            raise Error("only a receive has a source rank")
        return peer

    _source_rank = source_rank
