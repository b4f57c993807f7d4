"""Operations of several stages that need no thread to wait between them."""

import contextlib
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ..._job import OF_ONE_CALL, Handle
from ..._native import Error
from .. import _streams

T = TypeVar("T")
Stages = Generator[Handle[Any], Any, T]


def finished(result: T) -> Handle[T]:
    handle: Handle[T] = Handle()
    handle.set_result(result)
    return handle


def dismiss(handle: Handle[Any]) -> None:
    """For a part that has ended, of a whole whose own handle will tell the program of a failure.

    A failure of the job stays unread, since reading one of its errors counts for all of them.
    """
    error = handle.failure
    if not isinstance(error, Error) or error.status in OF_ONE_CALL:
        handle.exception()


def start(stages: Stages[T]) -> Handle[T]:
    """Runs stages here until it yields a handle, and then on the job's thread with its result.

    An exception before the first yield is raised here, and a later one goes to the handle.
    """
    outcome: Handle[T] = Handle()
    # Tensors made in inference mode can only be written in it, and the mode belongs to a thread.
    inference = torch.is_inference_mode_enabled()
    # So does the current stream.
    stream = _streams.current()

    def resume(awaited: Handle[Any]) -> None:
        results: list[T] = []
        try:
            with torch.inference_mode(inference), torch.no_grad(), _streams.entered(stream):
                try:
                    while awaited.done():
                        error = awaited.failure
                        dismiss(awaited)
                        awaited = stages.throw(error) if error else stages.send(awaited.result())
                except StopIteration as end:
                    outcome._follow = None if stream is None else stream.mark()
                    results.append(end.value)
        except Exception as error:
            outcome.set_exception(error)
            return
        if results:
            outcome.set_result(results.pop())
        else:
            awaited.add_done_callback(resume)

    try:
        with torch.no_grad():
            first = next(stages)
    except StopIteration as end:
        return finished(end.value)
    first.add_done_callback(resume)
    return outcome


def all_of(handles: Sequence[Handle[T]]) -> Stages[list[T]]:
    """Even after a failure it waits for all, so that none still holds its tensors."""
    for handle in handles:
        with contextlib.suppress(Exception):
            yield handle
    for handle in handles:
        if handle.failure is not None:
            raise handle.failure
    return [handle.result() for handle in handles]


def start_all(starts: Iterable[Callable[[], Handle[T]]]) -> Handle[list[T]]:
    """If one is refused, the rest are still made, or they would meet the peers' next calls."""
    members, refusal = [], None
    for each in starts:
        try:
            members.append(each())
        except Exception as error:
            refusal = refusal or error
    if refusal is None:
        return start(all_of(members))
    for member in members:
        member.add_done_callback(dismiss)
    raise refusal


_turns_lock = threading.RLock()
_last_turns: dict[Hashable, Handle[None]] = {}


@contextlib.contextmanager
def turn(series: Hashable) -> Iterator[Handle[None]]:
    """Gives a handle that finishes once all who entered with this series earlier have left.

    First stages finish in any order, but second stages of one name must start in the same order
    on every rank. A fresh name for each would do too, but the job remembers every name.
    """
    mine: Handle[None] = Handle()
    with _turns_lock:
        before = _last_turns.get(series) or finished(None)
        _last_turns[series] = mine

    def pass_on(_: object) -> None:
        with _turns_lock:
            if _last_turns.get(series) is mine:
                del _last_turns[series]
        mine.set_result(None)

    try:
        yield before
    finally:
        before.add_done_callback(pass_on)
