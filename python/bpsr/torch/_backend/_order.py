"""Keeps collectives that futures' callbacks start, as PowerSGD's do, matched across ranks.

A callback races with the main thread and with other callbacks, so one order of calls for a whole
group would differ from rank to rank. Its calls are matched by name instead:

- On the group of the collective that it follows, by that collective's place and its own place among
  that future's callbacks. Nothing waits.
- On another group, whose members may each follow a different collective, or after several
  collectives, by the order in which the callbacks were attached, which is the order in which NCCL
  runs them. Such a call waits for the earlier callbacks to end.
"""

import concurrent.futures
import hashlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from ..._native import Error, Status

T = TypeVar("T")

_LONGEST_NAME = 64


class _Thread(threading.local):
    callback: "Callback | None" = None


_thread = _Thread()
_attachments = itertools.count()
_unfinished: set["Callback"] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


class Order:
    """One group's collectives."""

    def __init__(self) -> None:
        self.count = 0
        """Of those that were made outside callbacks."""
        self._from_other_groups = itertools.count()

    def next(self, timeout: float) -> tuple[str | None, "Place"]:
        """Counts a collective. Gives the name that it is matched by, if it needs one."""
        callback = _thread.callback
        if callback is None:
            self.count += 1
            return None, Place(self, f"call {self.count}")
        if callback.place.order is self:
            place = callback.place.next()
        else:
            callback.wait_for_earlier(timeout)
            place = Place(self, f"call {next(self._from_other_groups)} from a callback")
        return place.name, place

    def callbacks(self) -> list["Callback"]:
        """Those that follow the group's collectives, and have yet to end."""
        return [each for each in _unfinished.copy() if self in each.place.after]


class Place:
    """A collective, a future or a callback, under a name that all ranks of a group give it.

    One that follows several collectives has no such name or order, and after has their groups'.
    """

    __slots__ = ("_followers", "_line", "after", "name", "order")

    def __init__(
        self, order: Order | None = None, name: str = "", after: Collection[Order] = ()
    ) -> None:
        self.order, self.name = order, name
        self.after = after if order is None else (order,)
        self._followers = itertools.count()
        # It is shared with all that follow.
        self._line = object()

    def next(self) -> "Place":
        name = f"{self.name}.{next(self._followers)}"
        if len(name) > _LONGEST_NAME:
            name = f"callback {hashlib.blake2b(name.encode(), digest_size=16).hexdigest()}"
        follower = Place(self.order, name, self.after)
        follower._line = self._line
        return follower

    def callbacks(self) -> list["Callback"]:
        """Those that follow the same collective, and have yet to end."""
        return [each for each in _unfinished.copy() if each.place._line is self._line]


class Callback:
    """One that has just been attached to the future at that place. It must be run and ended."""

    def __init__(self, future: Place) -> None:
        self.place = future.next()
        self.ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.keeps: list[object] = []
        # Where NCCL would run it, in its thread's program. Those of two threads have no order.
        parent = _thread.callback
        stem = (threading.get_ident(),) if parent is None else parent._position
        self._position: tuple[int, ...] = (*stem, next(_attachments))
        _unfinished.add(self)

    def run(self, function: Callable[[Any], T], future: Any) -> T:
        outer, _thread.callback = _thread.callback, self
        try:
            return function(future)
        finally:
            _thread.callback = outer

    def end(self) -> None:
        _unfinished.discard(self)
        self.keeps.clear()
        self.ended.set_result(None)

    def wait_for_earlier(self, timeout: float) -> None:
        here, deadline = (*self._position, next(_attachments)), time.monotonic() + timeout

        def is_earlier(position: tuple[int, ...]) -> bool:
            encloses = position == here[: len(position)]
            return position[0] == here[0] and position < here and not encloses

        # Those may attach more.
        while earlier := [each.ended for each in _unfinished.copy() if is_earlier(each._position)]:
            if concurrent.futures.wait(earlier, deadline - time.monotonic()).not_done:
                raise Error(
                    "this callback's collective comes after the callbacks that were attached "
                    f"before it, and one of those has not ended in {timeout:g} s; attach this one "
                    "first, or make the call outside a callback",
                    Status.TIMEOUT,
                )


def in_callback() -> bool:
    return _thread.callback is not None


def ends_of(callbacks: Iterable[Callback]) -> list[concurrent.futures.Future[None]]:
    """To wait for. A callback waits for none, since it might be what they are waiting for."""
    return [] if in_callback() else [each.ended for each in callbacks]


def keep_for_callbacks(thing: object) -> None:
    """Keeps it alive until the callbacks that are now attached have ended."""
    for callback in _unfinished.copy():
        callback.keeps.append(thing)
