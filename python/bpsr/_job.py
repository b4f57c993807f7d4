"""A rank's membership of a job, with operations on raw memory. Arrays and tensors build on this.

Reactors never call Python. One thread for each job reaps finished operations and completes their
handles, so buffers are released even if nobody waits.
"""

import atexit
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import itertools
import math
import os
import select
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from . import _native
from ._native import Error, Status, call, check, encode

T = TypeVar("T")

_REAP_BATCH = 64
_SIGNAL_CHECK_MS = 50


class _JobThread(threading.Thread):
    """Completes a job's handles, and so runs their callbacks."""


class Stream(Protocol):
    """A framework's CUDA stream."""

    @property
    def pointer(self) -> int: ...

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Makes it the calling thread's current stream."""

    def mark(self) -> Callable[[], None]:
        """Gives a function that makes its caller's current stream wait for what this now holds."""


class Handle(concurrent.futures.Future[T]):
    """An operation in flight. It can't be cancelled, since its peers count on it.

    Callbacks run on the job's own thread, so they must not wait for another operation.
    """

    __module__ = "bpsr"

    peer: int | None = None
    """Once it has succeeded: a receive's source, a send's destination or the last rank to join."""

    _follow: Callable[[], None] | None = None
    """If the result is still being written on a GPU: orders the caller's stream after that."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._process = os.getpid()

    def wait(self, timeout: float | None = None) -> T:
        """Gives the result, or raises bpsr.Error. Other threads run, and Ctrl-C interrupts."""
        return self.result(timeout)

    def result(self, timeout: float | None = None) -> T:
        self._refuse_endless_wait()
        result = super().result(timeout)
        if self._follow is not None:
            self._follow()
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_endless_wait()
        return super().exception(timeout)

    def _refuse_endless_wait(self) -> None:
        if self._process != os.getpid():
            raise Error("the operation belongs to the process that this one was forked from")
        if isinstance(threading.current_thread(), _JobThread) and not self.done():
            raise Error(
                "a callback can't wait for an operation, since its thread is the one that would "
                "finish it; use an _async call and add_done_callback"
            )


@dataclasses.dataclass(frozen=True)
class Info:
    """A job as this rank sees it; the fields are those of bpsr_get_info(3)."""

    __module__ = "bpsr"

    machines: int
    servers: int
    embedded_servers: int
    reactors: int
    io: str
    operations: int
    operation_bytes: int
    asynchronous: bool
    epoch: int


@dataclasses.dataclass(frozen=True)
class Generation:
    """One of an elastic job's; the fields are those of bpsr_get_generation(3)."""

    __module__ = "bpsr.elastic"

    step: int
    number: int
    holder: int
    behind: int
    newcomers: int


class Group:
    """Some or all of a job's ranks, numbered from 0 in the order of ranks."""

    __module__ = "bpsr"

    def __init__(self, job: "Job", ranks: Sequence[int], pointer: int | None) -> None:
        self.job = job
        self.ranks = tuple(ranks)
        self.rank = self.ranks.index(job.rank)
        self.size = len(self.ranks)
        self._pointer = pointer
        weakref.finalize(self, call["group_destroy"], pointer).atexit = False

    def submit(
        self,
        operation: str,
        *arguments: Any,
        finish: Callable[[], T],
        keep: object = None,
        name: str | None = None,
        priority: int = 0,
        gradient: bool = False,
        layout: int = 0,
        timeout: float | None = None,
        stream: Stream | None = None,
        compression: str | None = None,
        momentum: float = 0,
        learning_rate: float = 0,
        loss_scale: float = 0,
        staleness: int = 0,
    ) -> Handle[T]:
        """Calls bpsr_<operation> with the arguments that come between the job and the options.

        Buffers are addresses, and counts come from block_counts. keep stays alive until the
        operation ends. If it succeeds, finish runs on the job's thread and gives the result.
        With a stream the buffers are on its GPU, and finish puts its work in that stream.
        """
        options = _native.Options(
            struct_size=ctypes.sizeof(_native.Options),
            name=encode(name),
            priority=max(-(2**31), min(priority, 2**31 - 1)),
            gradient=gradient,
            group=self._pointer,
            layout=layout,
            timeout_ms=0 if timeout is None else max(1, math.ceil(min(timeout * 1e3, 2**32 - 1))),
            memory=_native.MEMORY_HOST if stream is None else _native.MEMORY_CUDA,
            stream=None if stream is None else stream.pointer,
            compression=encode(compression),
            momentum=momentum,
            learning_rate=learning_rate,
            loss_scale=loss_scale,
            staleness=staleness,
        )
        return self.job._submit(operation, arguments, options, finish, keep, stream)

    @contextlib.contextmanager
    def counting_refusals(
        self, operation: str, name: str | None = None, peer: int = 0, tag: int = 0
    ) -> Iterator[None]:
        """Wraps the checks that come before a submit. If they raise, the call still uses up its
        count and fails its peers; otherwise their step would meet this rank's next one."""
        try:
            yield
        except Exception:
            # 0 is not a type, so the library refuses these too.
            arguments: tuple[Any, ...] = (None, None, 0, 0, 0)
            if operation in ("send", "receive"):
                arguments = (None, 0, 0, peer, tag)
            else:
                operation = "push_pull"
            with contextlib.suppress(Error, ctypes.ArgumentError):
                text = name if isinstance(name, str) else None
                self.submit(operation, *arguments, finish=lambda: None, name=text)
            raise


def block_counts(counts: Sequence[int] | None) -> Any:
    """The C form of each rank's count. The caller checks that there is one for each."""
    return None if counts is None else (ctypes.c_size_t * len(counts))(*counts)


@dataclasses.dataclass
class _InFlight:
    handle: Handle[Any]
    finish: Callable[[], Any]
    keep: object
    has_peer: bool
    stream: Stream | None


_live_jobs: set["Job"] = set()


class Job:
    """Joins a job; bpsr_init(3) describes the arguments. Ctrl-C cancels the join."""

    __module__ = "bpsr"

    def __init__(
        self,
        *,
        rank: int | None = None,
        size: int | None = None,
        address: str | None = None,
        token: str | None = None,
        external_scheduler: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        if (rank is None) != (size is None):
            raise Error("give both rank and size, or neither", Status.CONFIG)
        self._settings = {name: str(value) for name, value in (settings or {}).items()}
        """Those that were given, which beat the environment's."""
        assignments = [encode(f"{name}={value}") for name, value in self._settings.items()]
        config = _native.Config(
            struct_size=ctypes.sizeof(_native.Config),
            rank=rank or 0,
            size=size or 0,
            address=encode(address),
            token=encode(token),
            settings=(ctypes.c_char_p * (len(assignments) + 1))(*assignments),
            external_scheduler=external_scheduler,
        )
        pointer = ctypes.c_void_p()
        check(call["init_start"](pointer, config))
        self._open(pointer, _native.NO_STEP)

    def _open(self, pointer: ctypes.c_void_p, step: int) -> None:
        """Takes over a job that is assembling."""
        self._process = os.getpid()
        self._pointer, self._queue = pointer, ctypes.c_void_p()
        # Reentrant, since a signal handler or a finalizer may make a call in the middle of one.
        self._lock = threading.RLock()
        self._closing = False
        self._failure: Error | None = None
        self._in_flight: dict[int, _InFlight] = {}
        self._numbers = itertools.count(1)
        self._join(step)
        self.rank: int = call["rank"](self._pointer)
        self.size: int = call["size"](self._pointer)
        self.local_rank: int = call["local_rank"](self._pointer)
        self.local_size: int = call["local_size"](self._pointer)
        self.world = Group(self, range(self.size), None)
        self._closing_signal = os.eventfd(0)
        self._ended = threading.Event()
        self._thread = _JobThread(target=self._serve, name="bpsr", daemon=True)
        self._thread.start()
        _live_jobs.add(self)

    def _join(self, step: int) -> None:
        try:
            while status := call["init_wait"](self._pointer, _SIGNAL_CHECK_MS):
                if status == Status.REGROUP:
                    successor = ctypes.c_void_p()
                    check(call["regroup_start"](self._pointer, step, successor))
                    failed, self._pointer = self._pointer, successor
                    check(call["shutdown"](failed))
                elif status != Status.PENDING:
                    check(status)
            check(call["queue_create"](self._queue))
        except BaseException:
            call["shutdown"](self._pointer)
            raise

    @property
    def is_open(self) -> bool:
        return not self._closing and self._process == os.getpid()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        # Before the lock, which a forked child may have inherited while it was held.
        if self._process != os.getpid():
            raise Error("the job belongs to the process that this one was forked from")
        with self._lock:
            if self._closing:
                raise Error("the job has been shut down", Status.CANCELLED)
            yield

    def info(self) -> Info:
        raw = _native.Info(struct_size=ctypes.sizeof(_native.Info))
        with self._in_use():
            check(call["get_info"](self._pointer, raw))
        values: dict[str, Any] = {f.name: getattr(raw, f.name) for f in dataclasses.fields(Info)}
        values.update(io=raw.io.decode(), asynchronous=bool(raw.asynchronous))
        return Info(**values)

    def generation(self) -> Generation:
        raw = _native.Generation(struct_size=ctypes.sizeof(_native.Generation))
        with self._in_use():
            check(call["get_generation"](self._pointer, raw))
        return Generation(*(getattr(raw, field.name) for field in dataclasses.fields(Generation)))

    def regroup(self, step: int) -> "Job":
        """Shuts this down, and gives the job's next generation; see bpsr_regroup(3)."""
        pointer = ctypes.c_void_p()
        with self._in_use():
            check(call["regroup_start"](self._pointer, step, pointer))
        try:
            if (failure := self.shutdown()) is not None:
                raise failure
        except BaseException:
            call["shutdown"](pointer)
            raise
        successor = Job.__new__(Job)
        successor._settings = self._settings
        successor._open(pointer, step)
        return successor

    def drop_out(self, reason: str) -> None:
        """As abort, but an elastic job goes on without this rank."""
        with self._in_use():
            check(call["drop_out"](self._pointer, encode(reason)))

    def take_speed(self) -> tuple[int, float] | None:
        """Removes the oldest sample of bpsr_take_speed(3): Unix time in ms, and bytes a second."""
        unix_ms, rate = ctypes.c_int64(), ctypes.c_uint64()
        with self._in_use():
            status = call["take_speed"](self._pointer, unix_ms, rate)
        if status == Status.PENDING:
            return None
        check(status)
        return unix_ms.value, float(rate.value)

    def group(self, ranks: Sequence[int], name: str | None = None) -> Group:
        """Only its members call this, with the same ranks and name. It doesn't wait for them."""
        pointer, members = ctypes.c_void_p(), (ctypes.c_int * len(ranks))(*ranks)
        with self._in_use():
            check(call["group_create"](self._pointer, members, len(ranks), encode(name), pointer))
        return Group(self, ranks, pointer.value)

    def abort(self, reason: str) -> None:
        """Fails the whole job, on every node."""
        with self._in_use():
            check(call["abort"](self._pointer, encode(reason)))

    def shutdown(self) -> Error | None:
        """Leaves the job, cancelling what is in flight, and gives its failure if it had one.

        A rank that hosts a server or the scheduler waits for the others to leave.
        """
        if self._process != os.getpid():
            return None
        with self._lock:
            if not self._closing:
                self._closing = True
                os.eventfd_write(self._closing_signal, 1)
        _live_jobs.discard(self)
        if threading.current_thread() is not self._thread:
            self._ended.wait()
        return self._failure

    def _submit(
        self,
        operation: str,
        arguments: tuple[Any, ...],
        options: _native.Options,
        finish: Callable[[], T],
        keep: object,
        stream: Stream | None,
    ) -> Handle[T]:
        handle: Handle[T] = Handle()
        options.user = number = next(self._numbers)
        options.queue = self._queue
        has_peer = operation in ("send", "receive", "join")
        with self._in_use():
            self._in_flight[number] = _InFlight(handle, finish, keep, has_peer, stream)
            status = call[operation](self._pointer, *arguments, options, None)
        if status != 0:
            error = _native.last_error(status)
            del self._in_flight[number]
            raise error
        return handle

    def _complete(self, op: int | None) -> None:
        entry = self._in_flight.pop(call["op_user"](op))
        peer = call["op_peer"](op) if entry.has_peer else None
        try:
            check(call["wait"](op))
            entry.handle.peer = peer
            if entry.stream is None:
                result = entry.finish()
            else:
                with entry.stream.entered():
                    result = entry.finish()
                    entry.handle._follow = entry.stream.mark()
        except Exception as error:
            entry.handle.set_exception(error.with_traceback(None))
        else:
            entry.handle.set_result(result)

    def _reap(self) -> None:
        ops = (ctypes.c_void_p * _REAP_BATCH)()
        while count := check(call["queue_reap"](self._queue, ops, len(ops), 0)):
            for op in ops[:count]:
                try:
                    self._complete(op)
                except BaseException as error:
                    # Such as sys.exit in a callback. Without this thread, no wait would ever end.
                    traceback.print_exc()
                    with contextlib.suppress(Error):
                        self.abort(f"a callback raised {error!r}")

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(call["queue_fd"](self._queue), select.POLLIN)
        poller.register(self._closing_signal, select.POLLIN)
        while not any(fd == self._closing_signal for fd, _ in poller.poll()):
            self._reap()
        # A signal handler may have shut down in the middle of a call, which must then find NULL.
        pointer, self._pointer.value = self._pointer.value, None
        # Here, so that the thread that asked for it stays open to Ctrl-C.
        if (status := call["shutdown"](pointer)) != 0:
            self._failure = _native.last_error(status)
        self._reap()
        call["queue_destroy"](self._queue)
        os.close(self._closing_signal)
        self._ended.set()


@atexit.register
def _leave_all() -> None:
    """A rank that ends with an uncaught exception gives that as the cause; others just leave."""
    cause = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for job in [job for job in _live_jobs if job.is_open]:
        if cause is not None:
            give_up = job.drop_out if job.generation().number else job.abort
            give_up(f"{type(cause).__name__}: {cause}")
        job.shutdown()
