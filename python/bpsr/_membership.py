"""Joining and leaving the process's job, and the operations that move no data."""

from collections.abc import Iterable, Mapping

from . import _current
from ._call import Call, blocking, choose_group, giving_peer, integer
from ._job import Group, Handle, Info, Job

_USER = "bpsr"


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    address: str | None = None,
    token: str | None = None,
    external_scheduler: bool = False,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Joins the job and waits until it has assembled. Does nothing if the process is in one.

    What isn't given comes from the environment; bpsr_init(3) describes the arguments.
    """
    _current.acquire(
        _USER,
        lambda: Job(
            rank=rank,
            size=size,
            address=address,
            token=token,
            external_scheduler=external_scheduler,
            settings=settings,
        ),
    )


def shutdown() -> None:
    """Leaves the job, unless another binding still uses it, and raises its failure, if any."""
    _current.release(_USER)


def is_initialized() -> bool:
    return _current.peek() is not None


def rank() -> int:
    return _current.get().rank


def size() -> int:
    return _current.get().size


def local_rank() -> int:
    return _current.get().local_rank


def local_size() -> int:
    return _current.get().local_size


def info() -> Info:
    return _current.get().info()


def get_pushpull_speed() -> tuple[int, float]:
    """BytePS's telemetry: removes the oldest (Unix time in ms, MB/s), or gives (0, -5.0)."""
    sample = _current.get().take_speed()
    return (0, -5.0) if sample is None else (sample[0], sample[1] / 1e6)


def abort(reason: str = "") -> None:
    """Fails the whole job, on every node."""
    _current.get().abort(reason)


def new_group(ranks: Iterable[int], name: str | None = None) -> Group:
    """Only its members call this, with the same ranks and name. It doesn't wait for them."""
    job = _current.get()
    return job.group([integer(each, "a group's rank", 0, job.size - 1) for each in ranks], name)


def barrier_async(
    *, name: str | None = None, group: Group | None = None, timeout: float | None = None
) -> Handle[None]:
    """Finishes once every rank has called it."""
    call = Call(choose_group(group), name, timeout=timeout)
    with call.checking("barrier"):
        pass
    return call.submit("barrier", finish=lambda: None)


def join_async(*, group: Group | None = None, timeout: float | None = None) -> Handle[int]:
    """This rank is out of data: the others' push-pulls go on without it, and averages count it as
    zeros. Finishes once every rank has called it, and gives the last to do so."""
    call = Call(choose_group(group), timeout=timeout)
    # A join belongs to no step, so a refused one has no count to use up.
    call.check_options()
    return giving_peer(call.submit("join", finish=lambda: None))


barrier = blocking(barrier_async)
join = blocking(join_async)
