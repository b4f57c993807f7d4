"""How the process ends, which decides how its jobs are left.

With an error (an uncaught exception, or SystemExit with a status or a text), they are failed at
once, with that as the reason, and nothing is waited for. Otherwise the bindings finish their work,
the jobs are left in good order, and a failure that nobody has read makes the status 1.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  Its hook joins threads, and must run after ours.
import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from . import _failures


class Member(Protocol):
    """A job, as the end of the process sees it."""

    def _give_up(self, reason: str) -> None: ...
    def _start_leaving(self) -> None: ...
    def _finish_leaving(self) -> None: ...


members: set[Member] = set()
os.register_at_fork(after_in_child=members.clear)

after_leaving: list[Callable[[], None]] = []
"""These run at exit, once no operation can finish any more."""

_finishers: list[Callable[[], None]] = []
_exit: SystemExit | None = None
_has_begun = False
_has_unread = False
_member_process: int | None = None
"""The last that joined a job. One that it forks inherits the bindings' work, but can't do it."""


def _is_error(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return not (error.code is None or (isinstance(error.code, int) and error.code == 0))
    return error is not None and not isinstance(error, GeneratorExit)


def _error() -> BaseException | None:
    """The one that has ended the program."""
    error = _exit
    if error is None and _has_begun and not hasattr(sys, "ps1"):
        error = getattr(sys, "last_value", None)
    return error if _is_error(error) else None


def is_failing() -> bool:
    """Whether an error has ended the program, or may be about to, since the caller is in a finally
    or except block. Nothing should then wait for a peer."""
    return _error() is not None or _is_error(sys.exc_info()[1])


def may_raise() -> bool:
    """False where an exception would mask another, or where Python would ignore it."""
    in_exit_hook = _has_begun and threading.current_thread() is threading.main_thread()
    return sys.exc_info()[1] is None and not in_exit_hook


def finish_at_exit(finish: Callable[[], None]) -> Callable[[], None]:
    """Decorates a binding's wait for its work, on which the peers count. Unless an error has ended
    the program, it runs before the jobs are left. What it raises is a failure that nobody read."""

    def guarded() -> None:
        if _error() is None and _member_process == os.getpid():
            try:
                finish()
            except Exception as error:
                _failures.note(error)
            except KeyboardInterrupt as error:
                _interrupted(error)

    # A hook of its own, so as to run before those of the frameworks that the binding has imported.
    atexit.register(guarded)
    _finishers.append(guarded)
    return finish


def _interrupted(error: KeyboardInterrupt) -> None:
    global _exit, _has_unread
    _exit, _has_unread = SystemExit("interrupted while it waited for its peers"), True
    _failures.note(error)
    _begin()


def _begin() -> None:
    """Runs before Python joins the program's threads, which may be waiting for operations."""
    global _has_begun
    _has_begun = True
    if (error := _error()) is not None:
        for member in members.copy():
            member._give_up(_failures.describe(error))


def _leave() -> bool:
    """True if the status must be 1 in place of 0."""
    global _has_unread
    _begin()
    has_own_status = _error() is not None and not _has_unread
    try:
        # Now too, since a rank that serves others may stay for long.
        _has_unread |= _failures.report()
        leaving = members.copy()
        for member in leaving:
            member._start_leaving()
        for member in leaving:
            member._finish_leaving()
    except KeyboardInterrupt as error:
        _interrupted(error)
    for hook in after_leaving:
        hook()
    _has_unread |= _failures.report()
    return _has_unread and not has_own_status


@atexit.register
def _at_exit() -> None:
    if _leave():
        # No exit hook can set the status, and os._exit would lose the other hooks and buffered
        # output. So C's exit calls exit(1), at which glibc goes on with the handlers that remain.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["exit"], ctypes.c_void_p(1), None)


@functools.cache
def _watch_system_exit() -> None:
    """Python tells no hook of the SystemExit that ends it. Its one trace is that the interpreter
    reads the exception's code with no Python function running, so that attribute is wrapped."""
    attributes = gc.get_referents(vars(SystemExit))[0]
    slot = attributes["code"]

    def get(error: SystemExit) -> Any:
        global _exit
        if sys._getframe().f_back is None:
            _exit = SystemExit(slot.__get__(error))
        return slot.__get__(error)

    attributes["code"] = property(get, slot.__set__, slot.__delete__, slot.__doc__)
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(SystemExit)
    if sys.version_info < (3, 12):
        _make_exit_raise()


def _make_exit_raise() -> None:
    """These versions' sys.exit makes no exception unless something catches it."""
    builtin = sys.exit

    @functools.wraps(builtin)
    def exit(status: object = None, /) -> NoReturn:
        try:
            builtin(status)  # type: ignore[arg-type]
        except SystemExit:
            raise

    # Under the names that modules have imported it by, too.
    for module in sys.modules.copy().values():
        if issubclass(type(module), types.ModuleType):
            # Not vars(), which would load a lazy module.
            names = object.__getattribute__(module, "__dict__")
            names.update({name: exit for name, value in names.copy().items() if value is builtin})


@functools.cache
def _watch_forked_workers() -> None:
    """multiprocessing ends the processes that it forks by os._exit, past all exit hooks."""
    real_exit = os._exit

    @functools.wraps(real_exit)
    def exit_after_leaving(status: int) -> NoReturn:
        global _exit
        try:
            if sys._getframe(1).f_globals.get("__package__") == "multiprocessing":
                _exit = SystemExit(status)
                _begin()
                for finish in reversed(_finishers):
                    finish()
                status = 1 if _leave() else status
        finally:
            real_exit(status)

    os._exit = exit_after_leaving


def enrol(member: Member) -> None:
    """Until it removes itself from members. A process that joins no job is left as it is."""
    global _member_process
    _member_process = os.getpid()
    members.add(member)
    _watch_system_exit()
    if (module := sys.modules.get("multiprocessing")) and module.parent_process() is not None:
        _watch_forked_workers()


# It refuses once the program has ended.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_begin)  # type: ignore[attr-defined]
