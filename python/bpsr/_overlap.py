"""Makes calls that share memory run in the order in which they were made, unless both only read it.

The library does that for the buffers that it is given. It knows nothing of the memory that Python
copies from before a call or writes after it, of a call's later stages, or of another job's calls.
So a call that conflicts with one of those is held back here until that one is done. Calls are
matched by their counts, so the later ones of its series wait behind it. Nothing blocks.
"""

import collections
import dataclasses
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from ._handle import Handle
from ._regions import Region


class Buffer(Protocol):
    """What a call reads or writes of its caller's memory."""

    @property
    def regions(self) -> Sequence[Region]: ...

    @property
    def is_staged(self) -> bool:
        """Whether Python touches them: an input as the call starts, an output at any time."""

    def prepare(self, was_held: bool) -> None:
        """Runs just before the call starts. If it was held back, copies made earlier are stale."""


@dataclasses.dataclass
class Deferred:
    """A Buffer for the first stage of a call, which only a later stage will touch."""

    regions: Sequence[Region]
    is_staged = True

    def prepare(self, was_held: bool) -> None:
        pass


Outcome = Handle[Any]


@dataclasses.dataclass
class _Held:
    outcome: Outcome
    awaited: dict[Outcome, bool]
    """Each with whether it writes this call's input."""
    start: Callable[[dict[Outcome, bool]], None]


_Claims = dict[Outcome, list[tuple[Region, bool]]]
"""The regions of calls in flight, each with whether it is written."""

_lock = threading.RLock()
# By the job that has them as buffers, or else under None.
_claims: dict[object, _Claims] = {}
_held: dict[Hashable, collections.deque[_Held]] = {}
_of_several_stages: set[Outcome] = set()
_is_starting = False


def _forget() -> None:
    global _lock, _is_starting
    _lock, _is_starting = threading.RLock(), False
    _claims.clear()
    _held.clear()
    _of_several_stages.clear()


os.register_at_fork(after_in_child=_forget)


def _conflicts(region: Region, writes: bool, orderer: object) -> Iterator[tuple[Outcome, bool]]:
    """Each with whether it writes. orderer is a job that has region as a buffer, or None."""
    start, end = region.start, region.end
    for job, claims in list(_claims.items()):
        if job is not None and job is orderer:
            continue
        for outcome, uses in list(claims.items()):
            for other, is_written in uses:
                if other.start >= end or start >= other.end or not (writes or is_written):
                    continue
                # Its waiter may get here before its callbacks have run.
                if not outcome.done() and region.overlaps(other):
                    yield outcome, is_written


def is_being_written(region: Region) -> bool:
    with _lock:
        return any(_conflicts(region, False, None))


def is_clear(job: object, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> bool:
    """True if enter would surely let the call start now, and the library guards what it writes."""
    if _held or _of_several_stages:
        return False
    for buffer in writes:
        if buffer.is_staged and (buffer.regions or isinstance(buffer, Deferred)):
            return False
    if not _claims:
        return True
    is_alone = len(_claims) == 1 and job in _claims
    return is_alone and not any(buffer.is_staged for buffer in (*reads, *writes))


def _claim(job: object, outcome: Outcome, buffer: Buffer, writes: bool) -> None:
    uses = _claims.setdefault(job, {}).setdefault(outcome, [])
    for region in buffer.regions:
        uses.append((region, writes))


def hold(outcome: Outcome, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
    """For a call of several stages, whose first was submitted with these: keeps later calls off
    them until outcome is done. The other stages must not claim them again."""
    with _lock:
        _of_several_stages.add(outcome)
        for buffers, is_written in ((reads, False), (writes, True)):
            for buffer in buffers:
                _claim(None, outcome, buffer, is_written)
    outcome.add_done_callback(lambda done: release(None, done))


def enter(
    job: object,
    series: Hashable,
    outcome: Outcome,
    reads: Sequence[Buffer],
    writes: Sequence[Buffer],
    start: Callable[[dict[Outcome, bool]], None],
    *,
    is_join: bool = False,
) -> bool:
    """True if the caller may start the call now. Otherwise start runs later, on any thread, with
    the outcomes that it has waited for, each mapped to whether that call was to write its input.

    release must follow, once the call has ended in any way.
    """
    uses = [(buffer, False) for buffer in reads] + [(buffer, True) for buffer in writes]
    awaited: dict[Outcome, bool] = {}
    with _lock:
        for buffer, is_written in uses:
            orderer = None if buffer.is_staged else job
            if not _claims or (orderer is not None and len(_claims) == 1 and job in _claims):
                continue
            for region in buffer.regions:
                for other, wrote in _conflicts(region, is_written, orderer):
                    awaited[other] = awaited.get(other, False) or (wrote and not is_written)
        if is_join:
            # A rank that has joined can start nothing.
            awaited.update((each.outcome, False) for queue in _held.values() for each in queue)
            awaited.update((each, False) for each in _of_several_stages if not each.done())
        is_held = bool(awaited) or series in _held
        for buffer, is_written in uses:
            if is_held or (buffer.is_staged and is_written):
                _claim(None, outcome, buffer, is_written)
            elif not buffer.is_staged:
                _claim(job, outcome, buffer, is_written)
        if is_held:
            _held.setdefault(series, collections.deque()).append(_Held(outcome, awaited, start))
    return not is_held


def release(job: object, outcome: Outcome) -> None:
    global _is_starting
    with _lock:
        _of_several_stages.discard(outcome)
        for key in (job, None):
            if (claims := _claims.get(key)) is not None:
                claims.pop(outcome, None)
                if not claims:
                    del _claims[key]
        # One loop starts them all, or a long chain of failures would overflow the stack.
        if _is_starting or not _held:
            return
        _is_starting = True
    escaped: BaseException | None = None
    while (series := _next_ready()) is not None:
        first = _held[series][0]
        try:
            first.start(first.awaited)
        except BaseException as error:
            # Such as sys.exit in a callback. The others must still start, or fail.
            escaped = error
        # Only now, so that no later call of the series gets ahead of it.
        with _lock:
            _held[series].popleft()
            if not _held[series]:
                del _held[series]
    if escaped is not None:
        raise escaped


def _next_ready() -> Hashable | None:
    global _is_starting
    with _lock:
        for series, queue in _held.items():
            if all(other.done() for other in reversed(queue[0].awaited)):
                return series
        _is_starting = False
        return None
