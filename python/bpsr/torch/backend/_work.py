"""torch's view of operations in flight."""

import concurrent.futures
import contextlib
import datetime
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._job import Handle
from ..._native import Error, Status
from . import _order, _threads


def _outcome(handles: Sequence[Handle[Any]], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    for handle in handles:
        handle.wait()
    return tensors


def _complete_after(handles: Sequence[Handle[Any]], trigger: torch.futures.Future[None]) -> None:
    if handles:
        rest = handles[1:]
        handles[0].add_done_callback(lambda _: _complete_after(rest, trigger))
    else:
        _threads.run(lambda: trigger.set_result(None))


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
                self._future = self._make_future()
            return self._future

    def _make_future(self) -> torch.futures.Future[Any]:
        handles, tensors = self.handles, self.tensors
        # Only a future that knows its GPUs orders streams: the child's callback follows the result
        # in one of torch's, and whoever uses the child follows that.
        gpus: list[Any] = list({tensor.device for tensor in tensors if tensor.is_cuda})
        trigger: torch.futures.Future[None] = torch.futures.Future(devices=gpus)
        # C++ would take the error from set_exception for a result, and crash.
        future = trigger.then(lambda _: _outcome(handles, tensors))
        if self._order is not None:
            _order.govern(future, self._order)
        if self.is_completed():
            trigger.set_result(None)
        else:
            _complete_after(handles, trigger)
        return future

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
