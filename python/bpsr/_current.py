"""The job that a process's bindings share, so that they can be mixed in one program."""

import threading
from collections.abc import Callable

from . import _ending, _failures, _native
from ._job import Job, finish_shutdowns
from ._native import Error, Status

_lock = threading.RLock()
_job: Job | None = None
_users: set[str] = set()


def peek() -> Job | None:
    return _job if _job is not None and _job.is_open else None


def get() -> Job:
    # In a forked child too, where rank and size still hold and operations are refused.
    if _job is None:
        raise Error("this process has not joined a job; call init() first")
    return _job


def setting(name: str) -> str:
    """As bpsr_get_setting(3) gives it: the job's or, before joining, the environment's."""
    return _native.setting(None, name) if (job := peek()) is None else job.setting(name)


def acquire(user: str, join: Callable[[], Job] = Job) -> Job:
    """Joins unless the process has. A user that acquires twice needs to release once."""
    global _job
    # Without the lock, since this waits for callbacks.
    finish_shutdowns()
    with _lock:
        job = peek()
        if job is None:
            job = _job = join()
            _users.clear()
        _users.add(user)
        return job


def regroup(step: int) -> Job:
    """Moves the process, and all the job's users, to its next generation."""
    global _job
    with _lock:
        if any(user.startswith("torch.distributed") for user in _users):
            raise Error(
                "a torch.distributed process group can't change its size; regroup only with "
                "byteps.torch's DistributedOptimizer or DistributedDataParallel, or let torchrun "
                "restart the job",
                Status.UNSUPPORTED,
            )
        job = get()
    # Without the lock, since this waits for the old job's callbacks.
    _job = job.regroup(step)
    return _job


def release(user: str, *, raises: bool = True) -> None:
    """The last user leaves the job, and gets its failure raised, unless that would mask another.

    A way of recovering, such as suspend, says raises=False. A failure that the program has not met
    otherwise is then reported at exit.
    """
    global _job
    with _lock:
        _users.discard(user)
        if _users or _job is None:
            return
        job, _job = _job, None
    # Without the lock, since this waits for callbacks that may themselves shut down.
    if (failure := job.leave()) is not None and raises and _ending.may_raise():
        _failures.read(failure)
        raise failure
