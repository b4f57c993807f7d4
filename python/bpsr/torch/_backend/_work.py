"""torch's view of operations in flight."""

import concurrent.futures
import datetime
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._job import Handle
from ..._native import Error, Status
from . import _order
from ._futures import future_of, outcome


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
        if seconds and concurrent.futures.wait(self.handles, seconds).not_done:
            raise Error(
                f"the wait timed out after {seconds:g} s; the operation goes on and still uses its "
                "tensors, so wait again or destroy the process group",
                Status.TIMEOUT,
            )
        outcome(self.handles, self.tensors)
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
        errors = [handle.exception() for handle in self.handles if handle.done()]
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
