"""Messages that a rank sends to itself. They are paired here, by tag and in order."""

import collections
import threading
from collections.abc import Sequence

from torch import Tensor

from ... import _failures
from ..._job import Handle
from ..._native import Error, Status
from . import _collectives
from ._collectives import Call
from ._membership import Membership


class _Half(Handle[None]):
    """A send or a receive."""

    def __init__(self, messages: "OwnMessages", key: tuple[str, int], timeout: float) -> None:
        super().__init__()
        self._messages, self._key, self._timeout = messages, key, timeout
        self._timer: threading.Timer | None = None

    def start_clock(self) -> None:
        if self._timer is None and not self.done():
            self._timer = timer = threading.Timer(self._timeout, self._expire)
            timer.daemon = True
            timer.start()
            self.add_done_callback(lambda _: timer.cancel())

    def _expire(self) -> None:
        if self._messages.withdraw(self._key, self):
            operation, tag = self._key
            text = (
                f"this rank's {operation} with itself, tag {tag}, met no matching call in "
                f"{self._timeout:g} s; start both before waiting, as batch_isend_irecv does"
            )
            self.set_exception(Error(text, Status.TIMEOUT))


class OwnMessages:
    def __init__(self, membership: Membership) -> None:
        job, self._rank = membership.job, membership.group.rank
        # A gather from this rank alone is a copy that takes its turn among calls that share memory.
        alone = job.group([job.rank], f"{membership.name} to itself")
        self._alone = Call(alone, None, membership.timeout, membership.sends.to[self._rank])
        self._lock = threading.RLock()
        self._unpaired: dict[tuple[str, int], collections.deque[tuple[_Half, Tensor]]] = {}

    def post(self, operation: str, tensors: Sequence[Tensor], tag: int, timeout: float) -> _Half:
        """operation is "send" or "receive"."""
        tensor, half = _collectives.only(tensors), _Half(self, (operation, tag), timeout)
        wanted = ("receive" if operation == "send" else "send", tag)
        with self._lock:
            if wanted not in self._unpaired:
                self._unpaired.setdefault((operation, tag), collections.deque()).append(
                    (half, tensor)
                )
                return half
            other, its_tensor = self._unpaired[wanted][0]
            self.withdraw(wanted, other)
        source, target = (tensor, its_tensor) if operation == "send" else (its_tensor, tensor)
        self._copy(source, target, (half, other))
        return half

    def withdraw(self, key: tuple[str, int], half: _Half) -> bool:
        """False if it has been paired."""
        with self._lock:
            waiting = self._unpaired.get(key, collections.deque())
            for number, (each, _) in enumerate(waiting):
                if each is half:
                    del waiting[number]
                    if not waiting:
                        del self._unpaired[key]
                    return True
        return False

    def cancel(self) -> None:
        with self._lock:
            unpaired, self._unpaired = self._unpaired, {}
        for waiting in unpaired.values():
            for half, _ in waiting:
                error = Error("the process group was destroyed first", Status.CANCELLED)
                half.set_exception(error)
                _failures.dismiss(error)

    def _copy(self, source: Tensor, target: Tensor, halves: Sequence[_Half]) -> None:
        def settle(copy: Handle[None]) -> None:
            for half in halves:
                half.peer, half._follow = self._rank, copy._follow
                if copy.failure is None:
                    half.set_result(None)
                else:
                    half.set_exception(copy.failure)

        try:
            if (source.numel(), source.dtype) != (target.numel(), target.dtype):
                raise Error(
                    f"this rank sends itself {source.numel()} of {source.dtype}, but receives "
                    f"{target.numel()} of {target.dtype}; make them the same",
                    Status.MISMATCH,
                )
            copy = _collectives.all_gather(self._alone, [target], [source])
        except Exception as error:
            copy = Handle()
            copy.set_exception(error)
        copy.add_done_callback(settle)
