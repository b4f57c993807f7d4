"""Sees to it that no failure goes unseen: one that nobody has read by the time that the process
ends is printed, and turns an exit status of 0 into 1. Any thread may call these.

What a binding has to do:

- Nothing, for a failure in a Handle. set_exception notes it, and wait, result and exception read
  it. Passing it on to another Handle notes it again. To look at it without telling the program, as
  for cleaning up, use Handle.failure and concurrent.futures.wait.
- note a failure that it has caught and holds for later, or hands to a framework that may drop it,
  and read it when the program gets it. dismiss one that it drops in favour of another.
- Wait for its own work at exit with _ending.finish_at_exit, and skip such waits in its shutdown
  while _ending.is_failing().
- Leave by _current.release, which raises a failed job's error.

A job's failure fails many calls, and so does a rank's leaving. Their errors share a Cause, and
reading one reads all, later ones too. An exception that was raised from such an error shares it.
"""

import os
import sys
import weakref
from collections.abc import Callable

from ._native import Error

_MOST_SHOWN = 10


class Cause:
    """What several errors have in common."""

    def __init__(self, *, is_excused: bool = False) -> None:
        self.is_excused = is_excused
        """The program asked for it, or a regroup has dealt with it."""
        self._read: set[object] = set()

    def explains(self, error: Error) -> None:
        _causes[error] = self, object()


# With a token for the error, which unlike its id is never another's.
_causes: weakref.WeakKeyDictionary[Error, tuple[Cause, object]] = weakref.WeakKeyDictionary()
_unread: dict[int, tuple[BaseException, Cause]] = {}
_presumed: dict[int, tuple[BaseException, Callable[[], bool]]] = {}
_reported: dict[int, BaseException] = {}
os.register_at_fork(after_in_child=_unread.clear)


def _cause_of(error: BaseException) -> tuple[Cause, object]:
    link: BaseException | None = error
    while link is not None and not (isinstance(link, Error) and link in _causes):
        link = link.__cause__
    return _causes[link] if isinstance(link, Error) else (Cause(), None)


def note(error: BaseException) -> None:
    """The program has yet to hear of this, even if it has been read before."""
    # Another thread may still be passing it on while the process ends.
    if id(error) in _reported:
        return
    cause, token = _cause_of(error)
    cause._read.discard(token)
    if not cause.is_excused:
        _unread[id(error)] = error, cause


def read(error: BaseException) -> None:
    """The program has been given this."""
    cause, token = _cause_of(error)
    cause._read.add(token)
    _presumed.pop(id(error), None)
    _unread.pop(id(error), None)


def dismiss(error: BaseException | None) -> None:
    """Another error stands for this one. Unlike reading, that tells the program of no Cause."""
    if error is not None:
        note(error)
        _unread.pop(id(error), None)


def presume_read(error: BaseException, *, unless: Callable[[], bool]) -> None:
    """For one that a framework raises out of bpsr's sight. unless is asked at exit."""
    _presumed[id(error)] = error, unless


def quoted_in(carrier: BaseException) -> list[BaseException]:
    """The unread failures that a framework's exception stands for, having kept only their text."""
    text = str(carrier)
    return [error for error, _ in _unread.copy().values() if str(error) and str(error) in text]


def report() -> bool:
    """Prints the failures that are unread, one for each cause. False if there is none."""
    for error, unless in _presumed.copy().values():
        if not unless():
            read(error)
    errors = []
    for error, cause in _unread.copy().values():
        if not cause.is_excused and not cause._read:
            errors.append(error)
            _reported[id(error)] = error
        read(error)
    lines = [f"a failure that nobody read: {describe(error)}" for error in errors[:_MOST_SHOWN]]
    if len(errors) > _MOST_SHOWN:
        lines.append(f"and {len(errors) - _MOST_SHOWN} more")
    if lines:
        sys.stderr.write("".join(f"bpsr: {line}\n" for line in lines))
    return bool(errors)


def describe(error: BaseException) -> str:
    name = type(error).__name__
    return f"{name}: {error}" if str(error) else name
