"""BytePS's calls for joining the job, leaving it, and this rank's place in it."""

from collections.abc import Callable

from .. import _current
from .._job import Job
from .._membership import prepare_resume
from .._native import Error

_USER = "byteps frameworks"

before_leaving: list[Callable[[], None]] = []
"""Each waits for a binding's operations in flight, on which the peers count."""


def init(lazy: bool = True) -> None:
    """Joins the job, and waits until it has assembled. A second call changes nothing."""
    _current.acquire(_USER)


def shutdown() -> None:
    """Leaves the job, unless another binding in this process is using it. Exiting does so too."""
    try:
        for wait in before_leaving:
            wait()
    finally:
        _current.release(_USER)


def suspend() -> None:
    """Leaves the job. Optimizers go on working after resume."""
    shutdown()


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


def rank() -> int:
    return current_job().rank


def size() -> int:
    return current_job().size


def local_rank() -> int:
    return current_job().local_rank


def local_size() -> int:
    return current_job().local_size


def is_asynchronous() -> bool:
    """Whether BYTEPS_ENABLE_ASYNC is on."""
    return current_job().info().asynchronous
