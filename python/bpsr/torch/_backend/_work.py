"""torch's view of operations in flight."""

import concurrent.futures
import datetime
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ... import _failures
from ..._job import Handle
from ..._native import Error, Status
from . import _profile
from ._futures import Future, as_tensor_list, future_of, outcome, when_done
from ._order import Place, ends_of
from ._untraced import untraced

# torch's WorkResult.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)


class _Thread(threading.local):
    reached: "list[Work] | None" = None
    """While this is a list, a Work that torch calls adds itself."""


_thread = _Thread()
_lock = threading.RLock()


@untraced
class Work(dist.Work):
    is_deferred: Callable[[], bool] | None = None
    """Whether its batch is open. Then the calls that its peers need first may have yet to be made,
    so wait doesn't wait."""
    _future: Future[Any] | None = None
    _result: Any = None

    def __init__(
        self,
        kind: str,
        handles: Sequence[Handle[Any]],
        tensors: Sequence[torch.Tensor],
        place: Place | None = None,
    ) -> None:
        super().__init__()
        self.handles = handles
        self.tensors = list(tensors)
        self._kind, self._place = kind, place
        _profile.in_flight(kind, self.get_future_result)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self.is_deferred is not None and self.is_deferred():
            return True
        with _profile.waiting(self._kind):
            # To torch, zero means no limit.
            if timeout and (seconds := timeout.total_seconds()) > 0:
                self._wait_at_most(seconds)
            try:
                outcome(self.handles, None)
            except Error as failure:
                # The thread that settles the future notes the failure anew, so it must go first.
                if self._future is not None:
                    self._future.done()
                    _failures.read(failure)
                raise
            if self._future is not None:
                torch._C.Future.wait(self._future)
                concurrent.futures.wait(self._callbacks())
        return True

    def _callbacks(self) -> list[concurrent.futures.Future[None]]:
        """With Gloo and NCCL alike, they have run by the time that a wait returns."""
        return [] if self._future is None else ends_of(self._future._place.callbacks())

    def _wait_at_most(self, seconds: float) -> None:
        if concurrent.futures.wait([*self.handles, *self._callbacks()], seconds).not_done:
            raise Error(
                f"the wait timed out after {seconds:g} s; the operation goes on and still uses its "
                "tensors, so wait again or abort the process group",
                Status.TIMEOUT,
            )

    def get_future(self) -> torch.futures.Future[Any]:
        with _lock:
            if self._future is None:
                self._future = future_of(self.handles, self.tensors, self.tensors, self._place)
        if _thread.reached is not None:
            _thread.reached.append(self)
        elif self._kind == "all_reduce" and self.tensors[0].dtype == torch.float16:
            # DDP's FP16_COMPRESS calls this from C++, so from no code that names it.
            caller = sys._getframe().f_back
            if caller is None or "get_future" not in caller.f_code.co_names:
                return as_tensor_list(self._future, self.tensors)  # type: ignore[no-any-return]
        return self._future

    def get_future_result(self) -> torch.futures.Future[int]:
        """It tells the flight recorder and the profiler of the end, and reads no failure."""
        with _lock:
            if self._result is None:
                self._result = torch._C.Future([])
                when_done(self.handles, self._tell_result)
        return self._result  # type: ignore[no-any-return]

    def _tell_result(self) -> None:
        result = _SUCCESS
        for handle in self.handles:
            if (failure := handle.failure) is not None:
                is_late = getattr(failure, "status", None) == Status.TIMEOUT
                result = _TIMEOUT if is_late else _COMM_ERROR
        self._result.set_result(result)

    def is_completed(self) -> bool:
        if _thread.reached is not None:
            _thread.reached.append(self)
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

    def block_current_stream(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        outcome(self.handles, None)
        peer = self.handles[0].peer if self.handles else None
        if peer is None:
            raise Error("only a receive has a source rank")
        return peer

    _source_rank = source_rank


def _reach(method: Callable[[Any], Any], holder: dist.Work) -> tuple[Work | None, Any]:
    """Calls torch's method. Gives the Work of bpsr's that it led to, if any, and its result."""
    outer, _thread.reached = _thread.reached, []
    try:
        result = method(holder)
        return next(iter(_thread.reached), None), result
    finally:
        _thread.reached = outer


@functools.cache
def see_through_holders() -> None:
    """The dispatcher gives Python a C++ holder in place of a backend's Work. That knows of no
    failure, and makes a plain future, whose then() runs a late callback in its caller without a
    trace. So three of its methods are passed on. Other backends' behave as before."""
    torchs: Any = dist.Work
    plain_future = torchs.get_future

    @functools.wraps(plain_future)
    def get_future(holder: dist.Work) -> Any:
        work, future = _reach(plain_future, holder)
        return future if work is None else work._future

    def passed_on(name: str) -> Callable[[dist.Work], Any]:
        plain = getattr(torchs, name)

        @functools.wraps(plain)
        def method(holder: dist.Work) -> Any:
            work, _ = _reach(torchs.is_completed, holder)
            return plain(holder) if work is None else getattr(work, name)()

        return untraced(method)

    torchs.get_future = untraced(get_future)
    torchs.exception, torchs.is_success = passed_on("exception"), passed_on("is_success")
