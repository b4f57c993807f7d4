"""A rank's membership of a job, and its calls in flight. Arrays and tensors build on this.

Reactors never call Python. One thread for each job reaps finished operations and completes their
handles, so buffers are released even if nobody waits.
"""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import math
import os
import select
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import _ending, _failures, _native, _overlap
from ._group import Group as Group
from ._group import without_buffers
from ._handle import Handle as Handle
from ._handle import JobThread
from ._native import Error, Status, call, check, encode
from ._submission import MESSAGES, Submission

_REAP_BATCH = 64
_SIGNAL_CHECK_MS = 50
# How long a rank that is leaving stays for its calls in flight, or to see where an exception leads.
_GRACE_S = 2.0
# Any other status comes from the job's failure or a rank's leaving, which many calls share.
OF_ONE_CALL = (Status.ARGUMENT, Status.MISMATCH, Status.UNSUPPORTED)
_UNWANTED = _failures.Cause(is_excused=True)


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
    machine: int


@dataclasses.dataclass(frozen=True)
class Generation:
    """One of an elastic job's; the fields are those of bpsr_get_generation(3)."""

    __module__ = "bpsr.elastic"

    step: int
    number: int
    holder: int
    behind: int
    newcomers: int


def _late_ranks(op: int | None) -> tuple[int, ...]:
    if (count := call["op_late_ranks"](op, None, 0)) <= 0:
        return ()
    ranks = (ctypes.c_int * count)()
    call["op_late_ranks"](op, ranks, count)
    return tuple(ranks)


before_leaving: list[Callable[["Job"], None]] = []
"""These run when the program shuts down a job that is well, and has no sum in flight."""

_lingering: set["Job"] = set()
"""Those whose shutdown has returned early, and that have yet to end."""
os.register_at_fork(after_in_child=_lingering.clear)


def finish_shutdowns() -> None:
    """The program has gone on after an exception, and its next job may need the same ports."""
    jobs = _lingering.copy()
    for job in jobs:
        job._start_leaving()
    for job in jobs:
        job._finish_leaving()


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
        config = _native.config(
            settings or {},
            rank=rank or 0,
            size=size or 0,
            address=encode(address),
            token=encode(token),
            external_scheduler=external_scheduler,
        )
        finish_shutdowns()
        pointer = ctypes.c_void_p()
        check(call["init_start"](pointer, config))
        self._open(pointer, _native.NO_STEP)

    @classmethod
    def _adopt(cls, pointer: ctypes.c_void_p, step: int = _native.NO_STEP) -> "Job":
        job = cls.__new__(cls)
        job._open(pointer, step)
        return job

    def _open(self, pointer: ctypes.c_void_p, step: int) -> None:
        """Takes over a job that is assembling."""
        self._process = os.getpid()
        self._pointer, self._queue = pointer, ctypes.c_void_p()
        # Reentrant, since a signal handler or a finalizer may make a call in the middle of one.
        self._lock = threading.RLock()
        self._closing = False
        self._wants_results = True
        self._stay_until = self._grace_until = math.inf
        self._last_words: str | None = None
        self._has_failed = False
        self._failure: Error | None = None
        self._causes: dict[object, _failures.Cause] = collections.defaultdict(_failures.Cause)
        self._in_flight: dict[int, Submission] = {}
        self._waits: dict[int, tuple[Group, int | None]] = {}
        """The calls on the short way, each with the program's thread that waits for it."""
        self._stand_ins: set[JobThread] = set()
        """They finish the calls whose waits were interrupted."""
        self._numbers = itertools.count(1)
        self._join(step)
        self.rank: int = call["rank"](self._pointer)
        self.size: int = call["size"](self._pointer)
        self.local_rank: int = call["local_rank"](self._pointer)
        self.local_size: int = call["local_size"](self._pointer)
        self.world = Group(self, range(self.size), None)
        self._closing_signal = os.eventfd(0)
        self._ended = threading.Event()
        self._thread = JobThread(target=self._serve, name="bpsr", daemon=True)
        self._thread.start()
        _ending.enrol(self)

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

    def _check_open(self) -> None:
        if self._process != os.getpid():
            raise Error("the job belongs to the process that this one was forked from")
        # Calls that were held back, and calls' later stages, start on the job's thread.
        if self._closing and not (
            threading.current_thread() in {self._thread, *self._stand_ins.copy()} and self._pointer
        ):
            error = Error("the job has been shut down", Status.CANCELLED)
            self._attribute(error)
            raise error

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        # Before the lock too, which a forked child may have inherited while it was held.
        self._check_open()
        with self._lock:
            self._check_open()
            try:
                yield
            except Error as error:
                self._attribute(error)
                _failures.read(error)
                raise

    def _cause_of(self, status: Status, group: Group) -> _failures.Cause:
        """For a status that may be one group's alone. The job ends with that of the world."""
        return self._causes[status if group is self.world else (status, group._identity[1:])]

    def _attribute(self, error: Error, group: Group | None = None, operation: str = "") -> None:
        """Finds the cause that error shares with others."""
        status, group = error.status, group or self.world
        is_unmet = status in (Status.CANCELLED, Status.LEFT)
        # A receive may be posted in case something comes. If anything is lost, its sender fails.
        is_receive = operation == "receive"
        was_aborted = (Status.CANCELLED, group._identity[1:]) in self._causes
        if is_unmet and (is_receive or not self._wants_results):
            _UNWANTED.explains(error)
        elif status == Status.TIMEOUT or (status == Status.CANCELLED and was_aborted):
            self._cause_of(status, group).explains(error)
            self._has_failed |= group is self.world
        elif status not in OF_ONE_CALL:
            self._causes[status].explains(error)
            self._has_failed |= not is_unmet

    def info(self) -> Info:
        raw = _native.Info(struct_size=ctypes.sizeof(_native.Info))
        with self._in_use():
            check(call["get_info"](self._pointer, raw))
        values: dict[str, Any] = {f.name: getattr(raw, f.name) for f in dataclasses.fields(Info)}
        values.update(io=raw.io.decode(), asynchronous=bool(raw.asynchronous))
        return Info(**values)

    def setting(self, name: str) -> str:
        """See bpsr_get_setting(3)."""
        with self._in_use():
            return _native.setting(self._pointer, name)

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
            self._grace_until = 0
            self._start_leaving()
            self._finish_leaving()
            for status in (Status.REGROUP, Status.LEFT, Status.CANCELLED):
                self._causes[status].is_excused = True
            if self._failure is not None:
                _failures.read(self._failure)
                raise self._failure
        except BaseException:
            call["shutdown"](pointer)
            raise
        return Job._adopt(pointer, step)

    def drop_out(self, reason: str) -> None:
        """As abort, but an elastic job goes on without this rank."""
        with self._in_use():
            check(call["drop_out"](self._pointer, encode(reason)))
        self._has_failed = self._causes[Status.CANCELLED].is_excused = True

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
        return Group(self, ranks, pointer.value, name)

    def abort(self, reason: str) -> None:
        """Fails the whole job, on every node."""
        with self._in_use():
            check(call["abort"](self._pointer, encode(reason)))
        self._has_failed = self._causes[Status.CANCELLED].is_excused = True

    def shutdown(self) -> Error | None:
        """Leaves the job, and gives its failure if it had one.

        Calls in flight get two seconds to finish, and are then cancelled. A rank that hosts a
        server or the scheduler waits for the others to leave.
        """
        if (failure := self.leave()) is not None:
            _failures.read(failure)
        return failure

    def leave(self) -> Error | None:
        """As shutdown, but the failure still counts as unread.

        In a finally or except block, nobody knows yet whether the exception will end the process.
        So this returns at once, and the rank stays a moment, to be able to fail the job with it.
        """
        if self._process != os.getpid() or self._ended.is_set():
            return self._failure
        is_busy = any(each.operation == "push_pull" for each in self._in_flight.copy().values())
        if self.is_open and not (
            is_busy
            or self._waits
            or self._has_failed
            or _ending.is_failing()
            or threading.current_thread() is self._thread
        ):
            for prepare in before_leaving:
                prepare(self)
        self._wants_results = False
        if _ending.is_failing() and not self._has_failed:
            _lingering.add(self)
            self._start_leaving(stay=_GRACE_S)
        else:
            self._start_leaving()
            self._finish_leaving()
        return self._failure

    def _start_leaving(self, stay: float = 0) -> None:
        with self._lock:
            now = time.monotonic()
            self._stay_until = min(self._stay_until, now + stay)
            self._grace_until = min(self._grace_until, now + _GRACE_S)
            if not self._closing:
                self._closing = True
                os.eventfd_write(self._closing_signal, 1)

    def _finish_leaving(self) -> None:
        # Once it has said goodbye it can't fail the job, but the library's own exit hook can.
        is_too_late = self._last_words is not None and not self._pointer.value
        if threading.current_thread() is not self._thread and not is_too_late:
            self._ended.wait()

    def _give_up(self, reason: str) -> None:
        """The process is ending with an error."""
        self._last_words = reason
        self._causes[Status.CANCELLED].is_excused = True
        self._start_leaving()

    def _enter(self, entry: Submission, is_later_stage: bool) -> None:
        self._check_open()
        if entry.operation == "free_compression_state":
            # Finalizers make this call, under any lock, so it stays clear of _overlap's.
            self._submit(entry)
            return
        handle = entry.handle
        handle.add_done_callback(lambda done: _overlap.release(self, done))
        start_later = functools.partial(self._start_held, entry)
        is_join = entry.operation == "join"
        uses = ((), ()) if is_later_stage else (entry.reads, entry.writes)
        if _overlap.enter(self, entry.series(), handle, *uses, start_later, is_join=is_join):
            try:
                self._start(entry, was_held=False)
            except Exception as error:
                handle.set_exception(error)
                _failures.read(error)
                raise
            except BaseException:
                # Ctrl-C. If the call never started, others must not wait for it.
                _overlap.release(self, handle)
                raise

    def _start_held(self, entry: Submission, awaited: Mapping[Handle[Any], bool]) -> None:
        failures = (other.failure for other, gives_input in awaited.items() if gives_input)
        try:
            if (lost_input := next(filter(None, failures), None)) is not None:
                status = lost_input.status if isinstance(lost_input, Error) else Status.MISMATCH
                text = "the call's input was to come from an earlier one, which failed"
                self._count_refusal(entry, text)
                first = lost_input.__cause__ or lost_input
                raise Error(f"{text}: {first}", status) from first
            with contextlib.nullcontext() if entry.stream is None else entry.stream.entered():
                for other in awaited:
                    if other._follow is not None:
                        other._follow()
                self._start(entry, was_held=True)
        except Exception as error:
            entry.handle.set_exception(error.with_traceback(None))

    def _start(self, entry: Submission, *, was_held: bool) -> None:
        try:
            for buffer in {id(each): each for each in (*entry.reads, *entry.writes)}.values():
                buffer.prepare(was_held)
        except Exception as error:
            self._count_refusal(entry, str(error) or type(error).__name__)
            raise
        self._submit(entry)

    def _count_refusal(self, entry: Submission, reason: str) -> None:
        # No peer expects an update.
        if entry.operation != "update_weights":
            operation, arguments = without_buffers(entry.operation, *entry.arguments[-2:])
            entry.options.refusal = encode(reason)
            with contextlib.suppress(Error):
                self._submit(dataclasses.replace(entry, operation=operation, arguments=arguments))

    def _submit(self, entry: Submission) -> None:
        entry.options.user = number = next(self._numbers)
        if not entry.options.blocking:
            entry.options.queue = self._queue
        with self._lock:
            self._check_open()
            self._in_flight[number] = entry
            op = ctypes.c_void_p() if entry.options.timeout_from_wait else entry.op
            try:
                check(call[entry.operation](self._pointer, *entry.arguments, entry.options, op))
            except (Error, ctypes.ArgumentError) as error:
                del self._in_flight[number]
                if isinstance(error, Error):
                    self._attribute(error, entry.group, entry.operation)
                raise
            entry.op = op
            if entry.is_awaited:
                call["op_start_clock"](op)

    def _start_clock(self, reference: "weakref.ref[Submission]") -> None:
        with self._lock:
            if (entry := reference()) is not None:
                entry.is_awaited = True
                call["op_start_clock"](entry.op)

    def _complete(self, op: int | None, number: int) -> None:
        entry = self._in_flight.pop(number)
        peer = call["op_peer"](op) if entry.operation in (*MESSAGES, "join") else None
        late_ranks = _late_ranks(op)
        if entry.options.timeout_from_wait:
            with self._lock:
                entry.op = None
        try:
            if (status := call["wait"](op)) != 0:
                failure = _native.last_error(status)
                failure.late_ranks = late_ranks
                self._attribute(failure, entry.group, entry.operation)
                raise failure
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
                    self._complete(op, call["op_user"](op))
                except BaseException as error:
                    # Such as sys.exit in a callback. Without this thread, no wait would ever end.
                    traceback.print_exc()
                    call["abort"](self._pointer, encode(f"a callback raised {error!r}"))

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(call["queue_fd"](self._queue), select.POLLIN)
        poller.register(self._closing_signal, select.POLLIN)
        while not any(fd == self._closing_signal for fd, _ in poller.poll()):
            self._reap()
        poller.unregister(self._closing_signal)
        while self._last_words is None and time.monotonic() < (
            self._grace_until if self._in_flight or self._waits else self._stay_until
        ):
            poller.poll(_SIGNAL_CHECK_MS)
            self._reap()
        # A signal handler may have shut down in the middle of a call, which must then find NULL.
        pointer, self._pointer.value = self._pointer.value, None
        if self._last_words is not None:
            call["drop_out"](pointer, encode(self._last_words))
        # Here, so that the thread that asked for it stays open to Ctrl-C. An elastic job that is
        # regrouping has not failed.
        if (status := call["shutdown"](pointer)) not in (Status.OK, Status.REGROUP):
            self._failure = _native.last_error(status)
            self._causes[self._failure.status].explains(self._failure)
            _failures.note(self._failure)
        self._reap()
        for thread in self._stand_ins.copy():
            if thread.is_alive():
                thread.join()
        call["queue_destroy"](self._queue)
        os.close(self._closing_signal)
        _ending.members.discard(self)
        _lingering.discard(self)
        self._ended.set()
