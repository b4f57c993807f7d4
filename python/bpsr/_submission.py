"""What Python keeps of a call while the library has it."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from . import _native, _overlap
from ._handle import Handle

if TYPE_CHECKING:
    from ._group import Group

MESSAGES = ("send", "receive")


class Stream(Protocol):
    """A framework's CUDA stream."""

    @property
    def pointer(self) -> int: ...

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Makes it the calling thread's current stream."""

    def mark(self) -> Callable[[], None]:
        """Gives a function that makes its caller's current stream wait for what this now holds."""


@dataclasses.dataclass
class Submission:
    handle: Handle[Any]
    group: "Group"
    operation: str
    arguments: tuple[Any, ...]
    options: _native.Options
    finish: Callable[[], Any]
    stream: Stream | None
    keep: object
    reads: Sequence[_overlap.Buffer]
    writes: Sequence[_overlap.Buffer]
    op: ctypes.c_void_p | None = None
    """With timeout_from_wait, or on the short way, while the library has the call."""
    is_awaited: bool = False

    def series(self) -> tuple[object, ...]:
        """Calls that the library may count together have the same."""
        # A receive from any source competes with all others of its tag.
        address = {"send": self.arguments[-2:], "receive": self.arguments[-1:]}.get(self.operation)
        return self.group._identity, self.options.name or None, address
