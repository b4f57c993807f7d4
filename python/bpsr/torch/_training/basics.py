"""Joining the job, leaving it, and this rank's place in it."""

from collections.abc import Iterable

from ... import _current, _ending
from ..._frameworks import server_weights
from ..._frameworks.basics import forget_place, info, prepare_resume, remember_place
from ..._frameworks.basics import local_rank as local_rank
from ..._frameworks.basics import local_size as local_size
from ..._frameworks.basics import rank as rank
from ..._frameworks.basics import size as size
from . import copies, exchange, reducer, shared_weights
from . import process_sets as sets
from .process_sets import ProcessSet, current_job, global_process_set

_USER = "byteps"
_is_initialized = False


def init(
    lazy: bool | None = True,
    process_sets: Iterable[ProcessSet] | str | None = None,
    *,
    comm: object = None,
) -> None:
    """Joins the job, and waits until it has assembled. A second call changes nothing."""
    global _is_initialized
    if comm is not None or not isinstance(lazy, int | None):
        raise NotImplementedError(
            "bpsr takes its ranks from the launcher, not from a communicator; call init() "
            "without one, and use add_process_set() for a subset"
        )
    if isinstance(process_sets, str) and process_sets != "dynamic":
        raise ValueError('process_sets must be a list of ProcessSet objects, or "dynamic"')
    _current.acquire(_USER)
    _is_initialized = True
    copies.watch()
    if not isinstance(process_sets, str | None):
        for each in process_sets:
            if each.process_set_id is None:
                sets.add_process_set(each)


def suspend() -> None:
    """Leaves the job. Optimizers and process sets go on working after resume."""
    remember_place()
    _leave(raises=False)


def _leave(raises: bool) -> None:
    global _is_initialized
    try:
        if is_initialized() and not _ending.is_failing():
            exchange.wait_for_all()
            server_weights.leave()
    finally:
        if is_initialized():
            reducer.restart_all()
        _is_initialized = False
        _current.release(_USER, raises=raises)


def resume(
    num_workers: int, num_servers: int, global_rank: int = -1, context: object = None
) -> None:
    """Joins a new job, whose scheduler and servers persist or have been started afresh."""
    prepare_resume(num_workers, num_servers, global_rank)
    init()


def shutdown() -> None:
    """Leaves the job, unless another binding in this process is using it. Exiting does so too.

    If the job has failed, this raises its error.
    """
    forget_place()
    try:
        _leave(raises=True)
    finally:
        sets.remove_all()


@_ending.finish_at_exit
def _let_gradients_arrive() -> None:
    """Leaving would cancel what slower ranks are waiting for."""
    if is_initialized():
        exchange.wait_for_all()


def is_initialized() -> bool:
    return _is_initialized and _current.peek() is not None


def cross_size() -> int:
    """The number of worker machines."""
    return info().machines


def is_homogeneous() -> bool:
    """Whether this machine has an equal share of the ranks."""
    return local_size() * cross_size() == size()


def cross_rank() -> int:
    """This machine's number."""
    return info().machine


def barrier(process_set: ProcessSet = global_process_set) -> None:
    process_set.group().submit("barrier", finish=lambda: None).wait()


def join(device: int = -1) -> int:
    """This rank is out of data, and counts as zeros until all are. Gives the last rank to join."""
    exchange.wait_for_all()
    shared_weights.send_all_changes()
    handle = current_job().world.submit("join", finish=lambda: None)
    handle.wait()
    reducer.restart_all()
    assert handle.peer is not None
    return handle.peer
