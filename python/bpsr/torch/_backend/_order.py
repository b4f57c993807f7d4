"""Keeps collectives that futures' callbacks start, as PowerSGD's do, matched across ranks.

Such a callback races with the main thread and with other callbacks, so one order of calls for the
whole group would differ from rank to rank. Instead, each callback has an order of its own, under a
name made from its place among its future's callbacks and from that future's collective's place.
"""

import contextvars
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

# A job keeps every name for good. Far fewer collectives than this have callbacks running at once.
_NAMES = 4096


class Order:
    """A series of one group's collectives that every rank starts in the same order."""

    def __init__(self, group: object, name: str | None = None) -> None:
        self._group = group
        self.name = name
        self._numbers = itertools.count()

    def current(self) -> "Order":
        """This, unless the caller is in a callback that follows one of the group's collectives."""
        inner = _running.get()
        return inner if inner is not None and inner._group is self._group else self

    def branch(self) -> "Order":
        """Counts a collective or a callback, and gives the order for whatever follows from it."""
        return Order(self._group, f"{self.name or 'after'} {next(self._numbers) % _NAMES}")


_running: contextvars.ContextVar[Order | None] = contextvars.ContextVar("order", default=None)
_orders: weakref.WeakKeyDictionary[Any, Order] = weakref.WeakKeyDictionary()


def _keeping_order(attach: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(attach)
    def replacement(future: Any, callback: Callable[[Any], Any]) -> Any:
        callbacks = _orders.get(future)
        if callbacks is None:
            return attach(future, callback)
        # One that is attached late runs at once, beside those that a thread is still running.
        order = callbacks.branch()
        chained = order.branch()

        def in_order(finished: Any) -> Any:
            token = _running.set(order)
            try:
                return callback(finished)
            finally:
                _running.reset(token)

        child = attach(future, in_order)
        if child is not None:
            _orders[child] = chained
        return child

    return replacement


@functools.cache
def _watch_callbacks() -> None:
    # The thread can't tell us: a callback on a finished future runs in its caller's. Nor can a
    # subclass, because only the plain futures made by then() can carry an error to C++.
    for name in ("then", "add_done_callback"):
        setattr(torch._C.Future, name, _keeping_order(getattr(torch._C.Future, name)))


def govern(future: object, order: Order) -> None:
    """Gives future's callbacks, and those chained to them, each a branch of order."""
    _watch_callbacks()
    _orders[future] = order
