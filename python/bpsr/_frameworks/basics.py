"""BytePS's calls for joining the job, leaving it, and this rank's place in it."""

import os
from collections.abc import Callable
from typing import NamedTuple

from .. import _current, _ending
from .._call import integer
from .._job import Info, Job
from .._native import Error

_USER = "byteps frameworks"

before_leaving: list[Callable[[], None]] = []
"""Each waits for a binding's operations in flight, on which the peers count."""


def init(lazy: bool = True) -> None:
    """Joins the job, and waits until it has assembled. A second call changes nothing."""
    _current.acquire(_USER)


def shutdown() -> None:
    """Leaves the job, unless another binding in this process is using it. Exiting does so too.

    If the job has failed, this raises its error.
    """
    forget_place()
    _leave(raises=True)


def suspend() -> None:
    """Leaves the job. Optimizers go on working after resume."""
    remember_place()
    _leave(raises=False)


def _leave(raises: bool) -> None:
    try:
        if not _ending.is_failing():
            for wait in before_leaving:
                wait()
    finally:
        _current.release(_USER, raises=raises)


def prepare_resume(num_workers: int, num_servers: int, global_rank: int = -1) -> None:
    """The start of BytePS's resume, for every binding: describes the job that init is to join."""
    if _current.peek() is not None:
        raise ValueError(
            "this rank is still in a job; call suspend() first, in every binding that has joined"
        )
    counts = {
        "DMLC_NUM_WORKER": integer(num_workers, "num_workers", 1, 2**31 - 1),
        "DMLC_NUM_SERVER": integer(num_servers, "num_servers", 0, 2**31 - 1),
    }
    if integer(global_rank, "global_rank", -1, 2**31 - 1) >= 0:
        counts["BYTEPS_GLOBAL_RANK"] = global_rank
    os.environ.update({name: str(count) for name, count in counts.items()})


def resume(
    num_workers: int, num_servers: int, global_rank: int = -1, context: object = None
) -> None:
    """Joins a new job."""
    prepare_resume(num_workers, num_servers, global_rank)
    init()


def current_job() -> Job:
    try:
        return _current.get()
    except Error:
        raise ValueError("byteps has not been initialized; call init() first") from None


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


_suspended: tuple[Place, Info] | None = None
"""The place in the job that was suspended, and its last info."""


def remember_place() -> None:
    """Just before a binding suspends. Until the next job, rank and its kin describe this one."""
    global _suspended
    if _current.peek() is not None:
        _suspended = place(), info()


def forget_place() -> None:
    global _suspended
    _suspended = None


def place() -> Place:
    if _suspended is not None and _current.peek() is None:
        return _suspended[0]
    job = current_job()
    return Place(job.rank, job.size, job.local_rank, job.local_size)


def info() -> Info:
    if _suspended is not None and _current.peek() is None:
        return _suspended[1]
    return current_job().info()


def rank() -> int:
    return place().rank


def size() -> int:
    return place().size


def local_rank() -> int:
    return place().local_rank


def local_size() -> int:
    return place().local_size


def is_asynchronous() -> bool:
    """Whether BYTEPS_ENABLE_ASYNC is on."""
    return current_job().info().asynchronous
