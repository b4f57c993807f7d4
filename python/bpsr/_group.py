"""Some of a job's ranks, and the calls that they submit on raw memory."""

import contextlib
import contextvars
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import _failures, _native, _overlap, _waiting
from ._handle import DONE, Handle
from ._native import Error, Status, call, check, encode
from ._submission import MESSAGES, Stream, Submission

if TYPE_CHECKING:
    from ._job import Job

T = TypeVar("T")

_are_names_transient = contextvars.ContextVar("are_names_transient", default=False)


@contextlib.contextmanager
def transient_names() -> Iterator[None]:
    """For calls under names that are made afresh, which the job would otherwise keep for good."""
    token = _are_names_transient.set(True)
    try:
        yield
    finally:
        _are_names_transient.reset(token)


class Group:
    """Some or all of a job's ranks, numbered from 0 in the order of ranks."""

    __module__ = "bpsr"

    def __init__(
        self, job: "Job", ranks: Sequence[int], pointer: int | None, name: str | None = None
    ) -> None:
        self.job = job
        self.ranks = tuple(ranks)
        self.rank = self.ranks.index(job.rank)
        self.size = len(self.ranks)
        self._pointer = pointer
        self._identity = job, self.ranks, name or None
        weakref.finalize(self, call["group_destroy"], pointer).atexit = False

    def submit(
        self,
        operation: str,
        *arguments: Any,
        finish: Callable[[], T],
        keep: object = None,
        reads: Sequence[_overlap.Buffer] = (),
        writes: Sequence[_overlap.Buffer] = (),
        is_later_stage: bool = False,
        name: str | None = None,
        priority: int = 0,
        gradient: bool = False,
        layout: int = 0,
        timeout: float | None = None,
        stream: Stream | None = None,
        compression: str | None = None,
        momentum: float = 0,
        learning_rate: float = 0,
        loss_scale: float = 0,
        staleness: int = 0,
        transient: bool = False,
        timeout_from_wait: bool = False,
        refusal: str | None = None,
        blocks: bool = False,
    ) -> Handle[T]:
        """Calls bpsr_<operation> with the arguments that come between the job and the options.

        Buffers are addresses, and counts come from block_counts. keep stays alive until the
        operation ends. If it succeeds, finish runs on the job's thread and gives the result.
        With a stream the buffers are on its GPU, and finish puts its work in that stream.
        reads and writes tell what it uses of the caller's memory, so that calls that share some
        run in order. They stay alive too. For a later stage, _overlap.hold has seen to the order.
        With blocks the caller is about to wait, and this may do that for it.
        """
        options = _native.Options(
            struct_size=ctypes.sizeof(_native.Options),
            name=encode(name),
            priority=max(-(2**31), min(priority, 2**31 - 1)),
            gradient=gradient,
            group=self._pointer,
            layout=layout,
            timeout_ms=_native.milliseconds(timeout),
            memory=_native.MEMORY_HOST if stream is None else _native.MEMORY_CUDA,
            stream=None if stream is None else stream.pointer,
            compression=encode(compression),
            momentum=momentum,
            learning_rate=learning_rate,
            loss_scale=loss_scale,
            staleness=staleness,
            # A finalizer may free a name's state in the middle of any other call.
            transient=transient
            or (_are_names_transient.get() and not operation.endswith("compression_state")),
            timeout_from_wait=timeout_from_wait,
            refusal=encode(refusal),
        )
        entry = Submission(
            DONE, self, operation, arguments, options, finish, stream, keep, reads, writes
        )
        if blocks and stream is None and _waiting.is_open_to(self.job, reads, writes):
            return _waiting.run(entry)
        entry.handle = Handle()
        if timeout_from_wait:
            entry.handle._start_clock = functools.partial(self.job._start_clock, weakref.ref(entry))
        self.job._enter(entry, is_later_stage)
        return entry.handle

    def abort(self, reason: str) -> None:
        """Fails the group's calls on all its members, now and later. Other groups go on."""
        with self.job._in_use():
            self.job._cause_of(Status.CANCELLED, self).is_excused = True
            check(call["group_abort"](self.job._pointer, self._pointer, encode(reason)))

    @contextlib.contextmanager
    def counting_refusals(
        self,
        operation: str,
        name: str | None = None,
        peer: int = 0,
        tag: int = 0,
        *,
        transient: bool = False,
    ) -> Iterator[None]:
        """Wraps the checks that come before a submit. If they raise, the call still uses up its
        count and fails its peers; otherwise their step would meet this rank's next one."""
        try:
            yield
        except Exception as error:
            operation, arguments = without_buffers(operation, peer, tag)
            try:
                held = self.submit(
                    operation,
                    *arguments,
                    finish=lambda: None,
                    name=name if isinstance(name, str) else None,
                    transient=transient,
                    refusal=str(error) or type(error).__name__,
                )
            except (Error, ctypes.ArgumentError) as refusal:
                _failures.dismiss(refusal)
            else:
                held.add_done_callback(lambda done: _failures.dismiss(done.failure))
            raise


def without_buffers(operation: str, peer: int = 0, tag: int = 0) -> tuple[str, tuple[Any, ...]]:
    """All collectives share their counts, so any of them can carry another's refusal."""
    return (operation, (None, 0, 0, peer, tag)) if operation in MESSAGES else ("barrier", ())


def block_counts(counts: Sequence[int] | None) -> Any:
    """The C form of each rank's count. The caller checks that there is one for each."""
    return None if counts is None else (ctypes.c_size_t * len(counts))(*counts)
