"""The short way, for a call whose caller waits at once.

The caller's own thread waits in the library, where it also does the work of a call within one
machine. So no other thread wakes, and a call that succeeds needs no future.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import _failures, _native, _overlap
from ._handle import DONE, Finished, Handle, JobThread
from ._native import Error, Status, call
from ._submission import MESSAGES, Submission

if TYPE_CHECKING:
    from ._group import Group
    from ._job import Job

T = TypeVar("T")
_Buffers = Sequence[_overlap.Buffer]

_SIGNAL_CHECK_MS = 50
_PENDING = int(Status.PENDING)
_wait_for, _wait = call["wait_for"], call["wait"]


def is_open_to(job: "Job", reads: _Buffers = (), writes: _Buffers = ()) -> bool:
    """False where another thread has to order the call, or where this one must not wait."""
    return _overlap.is_clear(job, reads, writes) and not isinstance(
        threading.current_thread(), JobThread
    )


def is_any_waiting(group: "Group") -> bool:
    """Whether another thread has a call of the group that went this way."""
    own = threading.get_ident()
    return any(its is group and thread != own for its, thread in list(group.job._waits.values()))


def run(entry: Submission) -> Handle[Any]:
    """Gives a handle that is done."""
    job, op = entry.group.job, ctypes.c_void_p()
    entry.options.blocking, entry.op = True, op
    try:
        job._waits[id(op)] = entry.group, threading.get_ident()
        job._start(entry, was_held=False)
        while (status := _wait_for(op, _SIGNAL_CHECK_MS)) == _PENDING:
            pass
    except BaseException as error:
        if op:
            _leave_running(entry, op)
        else:
            _failures.read(error)
        raise
    finally:
        job._waits.pop(id(op), None)
    if status != 0 or entry.operation in (*MESSAGES, "join"):
        return _complete(entry, op)
    del job._in_flight[entry.options.user]
    _wait(op)
    return Finished(entry.finish())


@functools.lru_cache(maxsize=64)
def _plain_options(group: int | None, timeout: float) -> _native.Options:
    return _native.Options(
        struct_size=ctypes.sizeof(_native.Options),
        group=group,
        timeout_ms=_native.milliseconds(timeout),
        blocking=True,
    )


def run_plain(
    group: "Group",
    operation: str,
    arguments: tuple[Any, ...],
    timeout: float,
    lend: Callable[[T, T], tuple[_Buffers, _Buffers]],
    read: T,
    written: T,
) -> Handle[None] | None:
    """As run, for a collective with no name, other option or result, on memory that isn't staged.

    It builds nothing unless the call fails or lasts, and only then has lend describe what it reads
    and writes. Gives None, having done nothing, if the way isn't open.
    """
    job, op, status = group.job, ctypes.c_void_p(), _PENDING
    # The library refuses a forked child's call, for less than it costs to ask here.
    if job._closing or not is_open_to(job):
        return None
    options = _plain_options(group._pointer, timeout)
    entry: Submission | None = None
    try:
        job._waits[id(op)] = group, threading.get_ident()
        if (refusal := call[operation](job._pointer, *arguments, options, op)) != 0:
            raise _native.last_error(refusal)
        while (status := _wait_for(op, _SIGNAL_CHECK_MS)) != 0:
            entry = entry or _enter(group, operation, arguments, *lend(read, written))
            if status != _PENDING:
                break
    except BaseException as error:
        if op:
            _leave_running(entry or _enter(group, operation, arguments, *lend(read, written)), op)
        elif isinstance(error, Error):
            job._attribute(error, group, operation)
            _failures.read(error)
        raise
    finally:
        job._waits.pop(id(op), None)
    if entry is not None:
        return _complete(entry, op)
    _wait(op)
    return DONE


def _enter(
    group: "Group", operation: str, arguments: tuple[Any, ...], reads: _Buffers, writes: _Buffers
) -> Submission:
    own = _native.Options(user=next(group.job._numbers))
    entry = Submission(
        DONE, group, operation, arguments, own, lambda: None, None, None, reads, writes
    )
    group.job._in_flight[own.user] = entry
    return entry


def _complete(entry: Submission, op: ctypes.c_void_p) -> Handle[Any]:
    entry.handle = Handle()
    entry.group.job._complete(op.value, entry.options.user)
    return entry.handle


def _leave_running(entry: Submission, op: ctypes.c_void_p) -> None:
    """After Ctrl-C the peers still count on the call, and its buffers stay the library's."""
    job, entry.handle = entry.group.job, Handle()
    _overlap.hold(entry.handle, entry.reads, entry.writes)
    job._waits[id(entry)] = entry.group, None

    def finish() -> None:
        _wait_for(op, -1)
        job._complete(op.value, entry.options.user)
        del job._waits[id(entry)]
        job._stand_ins.discard(thread)

    thread = JobThread(target=finish, name="bpsr, interrupted", daemon=True)
    job._stand_ins.add(thread)
    thread.start()
