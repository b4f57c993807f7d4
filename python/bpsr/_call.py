"""What every call on arrays shares: its options, their checks, and the counting of refusals."""

import contextlib
import dataclasses
import enum
import functools
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from . import _current
from ._arrays import Output
from ._job import Group, Handle
from ._native import Error, Rule
from ._overlap import Buffer

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def integer(value: Any, what: str, low: int, high: int) -> int:
    """ctypes would wrap a value that is out of range without a word."""
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise Error(f"{what} is {value!r}, but it must be an integer from {low} to {high}")
    return int(value)


def real(value: Any, what: str) -> float:
    """The library checks the range."""
    if not isinstance(value, numbers.Real):
        raise Error(f"{what} is {value!r}, but it must be a number")
    return float(value)


UNCOUNTED = 2**32 - 1
"""As a staleness: the update neither waits for other ranks, nor counts towards a bound."""


def choose_staleness(staleness: int | None) -> int:
    """The library takes 0 for BPSR_STALENESS, but a caller who gave 0 would mean lockstep."""
    return 0 if staleness is None else integer(staleness, "staleness", 1, 2**32 - 1)


def is_flag(value: object) -> bool:
    """A Rule is an integer too, and nearly anything is true."""
    is_number = isinstance(value, numbers.Integral | np.bool_) and not isinstance(value, enum.Enum)
    return is_number and value in (0, 1)


def choose_rule(average: bool, rule: Rule | None) -> Rule:
    if not is_flag(average):
        raise Error(f"average is {average!r}, but it must be true or false; write rule= or name=")
    if rule is None:
        return Rule.AVG if average else Rule.SUM
    if not isinstance(rule, Rule):
        raise Error(f"rule is {rule!r}, but it must be a bpsr.Rule, such as bpsr.Rule.MAX")
    return rule


def choose_coding(compression: str | None, **factors: float) -> dict[str, Any]:
    """Checks those options, and gives the ones that are set."""
    if compression is not None and not isinstance(compression, str):
        raise Error(f"compression is {compression!r}, but it must be text, such as 'topk:0.01'")
    options = {name: real(value, name) for name, value in factors.items()}
    return {key: value for key, value in {**options, "compression": compression}.items() if value}


def choose_group(group: Group | None) -> Group:
    if group is not None and not isinstance(group, Group):
        raise Error(f"group is {group!r}, but it must come from bpsr.new_group")
    return _current.get().world if group is None else group


@dataclasses.dataclass
class Call:
    group: Group
    name: str | None = None
    priority: int = 0
    timeout: float | None = None
    is_later_stage: bool = False
    """Then the first stage has waited for the caller's memory, and keeps other calls off it."""

    def check_options(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise Error(f"name is {self.name!r}, but it must be a str or None")
        if not isinstance(self.priority, numbers.Integral):
            raise Error(f"priority is {self.priority!r}, but it must be an integer")
        timeout = self.timeout
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise Error(f"timeout is {timeout!r}, but it must be a positive number of seconds")

    @contextlib.contextmanager
    def checking(self, operation: str, peer: int = 0, tag: int = 0) -> Iterator[None]:
        """Keep submit outside: the library counts its own refusals."""
        with self.group.counting_refusals(operation, self.name, peer, tag):
            self.check_options()
            yield

    def member(self, rank: Any, what: str) -> int:
        return integer(rank, what, 0, self.group.size - 1)

    def submit(
        self,
        operation: str,
        *arguments: Any,
        reads: Buffer | None = None,
        writes: Buffer | None = None,
        finish: Callable[[], Any] | None = None,
        keep: object = None,
        **options: Any,
    ) -> Handle[Any]:
        """Without finish, the result is that of writes if it is an Output, or else None."""
        reading = [] if reads is None else [reads]
        writing = [] if writes is None else [writes]
        return self.group.submit(
            operation,
            *arguments,
            finish=finish or (writes.finish if isinstance(writes, Output) else lambda: None),
            keep=keep,
            reads=reading,
            writes=writing,
            is_later_stage=self.is_later_stage,
            name=self.name,
            priority=operator.index(self.priority),
            timeout=self.timeout,
            blocks=_is_awaited(),
            **options,
        )


def then(first: Handle[T], follow: Callable[[T], Handle[U]]) -> Handle[U]:
    """Starts another operation once first has succeeded, and stands for both."""
    both: Handle[U] = Handle()

    def after_second(second: Any) -> None:
        if (error := second.exception()) is not None:
            both.set_exception(error)
        else:
            both.set_result(second.result())

    def after_first(done: Any) -> None:
        try:
            second = follow(done.result())
        except Exception as error:
            both.set_exception(error)
        else:
            second.add_done_callback(after_second)

    first.add_done_callback(after_first)
    return both


def giving_peer(handle: Handle[Any]) -> Handle[int]:
    outer: Handle[int] = Handle()

    def after(done: Any) -> None:
        if (error := done.exception()) is not None:
            outer.set_exception(error)
        else:
            outer.peer = done.peer
            outer.set_result(done.peer)

    handle.add_done_callback(after)
    return outer


def blocking(start: Callable[P, Handle[T]]) -> Callable[P, T]:
    """The form of an _async call that waits for its result."""

    @functools.wraps(start)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        return start(*arguments, **keywords).wait()

    call.__name__ = call.__qualname__ = start.__name__.removesuffix("_async")
    return call


_BLOCKING = blocking(giving_peer).__code__


def _is_awaited() -> bool:
    """Whether a blocking form has led here through this package alone. A flag would also be seen
    by calls that a signal handler, a finalizer or an __array__ makes meanwhile."""
    frame = sys._getframe(1).f_back
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        if frame.f_code is _BLOCKING:
            return True
        frame = frame.f_back
    return False
