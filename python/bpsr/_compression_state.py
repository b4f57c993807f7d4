"""What the job keeps for a compressed gradient: residuals, momentum and its place in the draws.

bpsr_get_compression_state(3) has the rules. No call here waits for another rank.
"""

import concurrent.futures
import ctypes
import dataclasses
import struct
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _failures, _job
from ._arrays import address, readable
from ._call import Call, choose_group
from ._job import Group, Handle, Job
from ._native import Error

Saved = npt.NDArray[np.uint8]

# Two fields of a saved state's header.
_RANK, _RANK_OFFSET, _NOBODY = struct.Struct("<i"), 8, -1
_DRAW = slice(48, 64)
_free = ctypes.CDLL(None).free
_free.argtypes, _free.restype = [ctypes.c_void_p], None


def _call(name: str, group: Group | None) -> Call:
    call = Call(choose_group(group), name)
    call.check_options()
    return call


def _start_getting(name: str, group: Group | None) -> Handle[Saved | None]:
    pointer, size = ctypes.c_void_p(), ctypes.c_size_t()

    def finish() -> Saved | None:
        if pointer.value is None:
            return None
        memory = (ctypes.c_uint8 * size.value).from_address(pointer.value)
        weakref.finalize(memory, _free, pointer.value).atexit = False
        return np.frombuffer(memoryview(memory), np.uint8)

    return _call(name, group).submit("get_compression_state", pointer, size, finish=finish)


def _as_saved(state: Any) -> Saved:
    array = np.frombuffer(state, np.uint8) if isinstance(state, bytes) else readable(state)
    if array.dtype != np.uint8 or array.ndim != 1:
        raise Error(f"the state is {array.dtype} of shape {array.shape}; give the saved bytes")
    return np.ascontiguousarray(array)


def _start_setting(state: Saved | None, name: str, group: Group | None) -> Handle[None]:
    arguments = (None, 0) if state is None else (address(state), state.size)
    call = _call(name, group)
    return call.submit("set_compression_state", *arguments, finish=lambda: None, keep=state)


def get_compression_state(name: str, *, group: Group | None = None) -> Saved | None:
    """This rank's part of the name's state, as an array of bytes, or None if it has none."""
    return _start_getting(name, group).wait()


def set_compression_state(state: Any, name: str, *, group: Group | None = None) -> None:
    """Replaces this rank's part of the name's state. None frees it."""
    _start_setting(None if state is None else _as_saved(state), name, group).wait()


def free_compression_state(name: str, *, group: Group | None = None) -> None:
    """The name's next push-pull starts afresh."""
    set_compression_state(None, name, group=group)


@dataclasses.dataclass
class _Place:
    """Where in a job a state is."""

    group: weakref.ref[Group] | None = None
    name: str = ""

    def open_group(self) -> Group | None:
        group = None if self.group is None else self.group()
        return group if group is not None and group.job.is_open else None

    def vacate(self, is_collected: bool = False) -> None:
        group, self.group = self.open_group(), None
        if group is not None:
            try:
                if is_collected:
                    group.submit("free_compression_state", finish=lambda: None, name=self.name)
                else:
                    _start_setting(None, self.name, group)
            except Error as error:
                _failures.dismiss(error)


class GradientState:
    """One gradient's state, for whoever owns that gradient. The job frees it when this is."""

    def __init__(self) -> None:
        self._place = _Place()
        self._loaded: Saved | None = None
        self._is_own = False
        weakref.finalize(self, self._place.vacate, is_collected=True).atexit = False

    @property
    def is_in_job(self) -> bool:
        return self._place.open_group() is not None

    def attach(self, group: Group, name: str) -> None:
        """Call it before each push-pull, among the checks whose refusals are counted."""
        if self._place.open_group() is group and self._place.name == name:
            return
        self._place.vacate()
        if (loaded := self._loaded) is not None:
            if self._is_own and _rank_of(loaded) != _NOBODY:
                _RANK.pack_into(loaded.data, _RANK_OFFSET, group.rank)
            _start_setting(loaded, name, group)
        self._place.group, self._place.name, self._loaded = weakref.ref(group), name, None
        _attached.add(self)

    def load(self, saved: Any, is_own: bool = False) -> None:
        """Replaces the state, with none for None. It needs no job.

        Only the rank that saved it gets the residuals. is_own says that this process did, whatever
        its rank was then.
        """
        self._loaded = None if saved is None else _as_saved(saved).copy()
        self._is_own = is_own
        self._place.vacate()

    def _start_reading(self, rank: int | None = None) -> Handle[Saved | None]:
        if (group := self._place.open_group()) is not None:
            return _start_getting(self._place.name, group)
        handle: Handle[Saved | None] = Handle()
        if self._loaded is None:
            handle.set_result(None)
        elif self._is_own or rank in (None, _rank_of(self._loaded)):
            handle.set_result(self._loaded.copy())
        else:
            handle.set_result(_disowned(self._loaded))
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of its owner has gradients of its own."""
        return GradientState, ()


_attached: weakref.WeakSet[GradientState] = weakref.WeakSet()


def _rank_of(saved: Saved) -> int:
    is_whole = saved.size >= _DRAW.stop
    return int(_RANK.unpack_from(saved.data, _RANK_OFFSET)[0]) if is_whole else _NOBODY


def _disowned(saved: Saved) -> Saved:
    saved = saved.copy()
    _RANK.pack_into(saved.data, _RANK_OFFSET, _NOBODY)
    return saved


def following(own: Saved | None, leaders: Saved | None) -> Saved | None:
    """What a rank that takes over another's training loads, with is_own: its own state if that is
    of the same step, and otherwise the leader's momentum and draws."""
    if leaders is None or (own is not None and np.array_equal(own[_DRAW], leaders[_DRAW])):
        return None if leaders is None else own
    return _disowned(leaders)


def read(states: Iterable[GradientState], rank: int | None = None) -> list[Saved | None]:
    """Each one's bytes, or None where there is no state. Raises the job's failure.

    With this process's rank, they are fit to be loaded with is_own.
    """
    return [each.wait() for each in [state._start_reading(rank) for state in states]]


def save(states: Iterable[GradientState]) -> list[Saved | None]:
    """As read, for a checkpoint, which matters most once the job has failed."""
    states = list(states)
    try:
        return read(states)
    except Error as error:
        warnings.warn(f"compression's state was lost with the job: {error}", stacklevel=2)
        return [None] * len(states)


def _take_out_of(job: Job) -> None:
    """Keeps the job's states for a later checkpoint, or for the next job."""
    states = [each for each in _attached if (g := each._place.open_group()) and g.job is job]
    handles = [state._start_reading() for state in states]
    concurrent.futures.wait(handles)
    for state, handle in zip(states, handles, strict=True):
        if handle.failure is None:
            state._place.group, state._loaded, state._is_own = None, handle.wait(), True


_job.before_leaving.append(_take_out_of)


class NamedStates:
    """Those of the whole job's gradients that bpsr.push_pull compresses, for an elastic state."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._of_jobs: weakref.WeakKeyDictionary[Job, dict[str, GradientState]]
        self._of_jobs = weakref.WeakKeyDictionary()

    def of(self, job: Job) -> dict[str, GradientState]:
        return self._of_jobs.setdefault(job, {})

    def need(self, job: Job, name: str) -> GradientState:
        if (state := self.of(job).get(name)) is None:
            state = self.of(job)[name] = GradientState()
        state.attach(job.world, name)
        # The program doesn't own it, so it ends with the job.
        _attached.discard(state)
        return state

    def restore(self, job: Job, name: str, saved: Saved | None) -> None:
        self.need(job, name).load(saved, is_own=True)
        self.need(job, name)


named = NamedStates()
