"""The future of an operation."""

import concurrent.futures
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from . import _failures
from ._native import Error

T = TypeVar("T")


class JobThread(threading.Thread):
    """Completes a job's handles, and so runs their callbacks."""


class Handle(concurrent.futures.Future[T]):
    """An operation in flight. It can't be cancelled, since its peers count on it.

    Callbacks run on the job's own thread, so they must not wait for another operation.
    """

    __module__ = "bpsr"

    peer: int | None = None
    """Once it has succeeded: a receive's source, a send's destination or the last rank to join."""

    _follow: Callable[[], None] | None = None
    """If the result is still being written on a GPU: orders the caller's stream after that."""

    _start_clock: Callable[[], None] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._process = os.getpid()

    def wait(self, timeout: float | None = None) -> T:
        """Gives the result, or raises bpsr.Error. Other threads run, and Ctrl-C interrupts."""
        return self.result(timeout)

    def start_clock(self) -> None:
        """For a call whose timeout runs from the wait, if the program waits in some other way."""
        if self._start_clock is not None:
            self._start_clock()

    def result(self, timeout: float | None = None) -> T:
        self._refuse_endless_wait()
        self.start_clock()
        try:
            result = super().result(timeout)
        except BaseException as error:
            if error is self.failure:
                _failures.read(error)
            raise
        if self._follow is not None:
            self._follow()
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_endless_wait()
        self.start_clock()
        if (error := super().exception(timeout)) is not None:
            _failures.read(error)
        return error

    @property
    def failure(self) -> BaseException | None:
        """For bindings: the error, if there is one yet, which still counts as unread."""
        return super().exception() if self.done() else None

    def set_exception(self, exception: BaseException | None) -> None:
        if exception is not None:
            _failures.note(exception)
        super().set_exception(exception)

    def add_done_callback(self, fn: Callable[["Handle[T]"], object]) -> None:
        def guarded(done: Any) -> None:
            try:
                fn(done)
            except Error as error:
                # Future only logs it.
                _failures.note(error)
                raise

        super().add_done_callback(guarded)

    def _refuse_endless_wait(self) -> None:
        if self._process != os.getpid():
            raise Error("the operation belongs to the process that this one was forked from")
        if isinstance(threading.current_thread(), JobThread) and not self.done():
            raise Error(
                "a callback can't wait for an operation, since its thread is the one that would "
                "finish it; use an _async call and add_done_callback"
            )


class Finished(Handle[T]):
    """One that had succeeded before anything could wait for it. It needs no state of its own."""

    # What concurrent.futures reads.
    _state, _exception = "FINISHED", None
    _waiters: list[Any] = []  # noqa: RUF012

    def __init__(self, result: T) -> None:
        self._result: Any = result

    @property
    def _condition(self) -> Any:  # type: ignore[override]
        return vars(self).setdefault("_own_condition", threading.Condition())

    def result(self, timeout: float | None = None) -> T:
        return self._result  # type: ignore[no-any-return]

    def done(self) -> bool:
        return True

    def _refuse_endless_wait(self) -> None:
        pass


DONE: Handle[None] = Finished(None)
