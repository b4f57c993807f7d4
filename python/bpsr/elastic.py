"""Training that outlives its workers and servers, in the style of Horovod Elastic.

This module knows no framework. bpsr.torch.elastic adds PyTorch's state.
"""

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from . import _current, _pickles
from ._compression_state import GradientState, Saved, following, named, read
from ._elementwise import broadcast, push_pull
from ._job import Generation, Job
from ._membership import barrier
from ._native import MOST_URGENT, NO_STEP, Error, Rule, Status
from ._objects import broadcast_state

__all__ = ["Generation", "State", "admit", "drop_out", "generation", "regroup", "run"]

P = ParamSpec("P")
S = TypeVar("S", bound="State")
T = TypeVar("T")

_runs_finished: weakref.WeakKeyDictionary[Job, int] = weakref.WeakKeyDictionary()


def generation() -> Generation:
    """Its number is 0 if the job isn't elastic."""
    return _current.get().generation()


def regroup(step: int | None) -> Generation:
    """Moves this rank to the job's next generation. step is the last that it has saved, if any."""
    if step is not None and not 0 <= operator.index(step) < 2**63:
        raise Error(f"the step is {step}; give 0 or more, or None")
    return _current.regroup(NO_STEP if step is None else step).generation()


def _count_newcomers() -> int:
    """The same call as bpsr_admit makes, with a wait that Ctrl-C interrupts."""
    own = generation()
    if own.number == 0:
        return 0
    heard = np.array([own.newcomers], np.int32)
    return int(push_pull(heard, rule=Rule.MAX, name="bpsr_admit", priority=MOST_URGENT)[0])


def _make_way_for(count: int) -> None:
    if count > 0:
        raise Error(f"the job is regrouping, to admit {count} more", Status.REGROUP)


def admit() -> None:
    """Every rank calls it between two steps. If workers are waiting to join, it raises bpsr.Error
    with the status REGROUP on every rank."""
    _make_way_for(_count_newcomers())


def drop_out(reason: str = "") -> None:
    """Fails this rank, and lets an elastic job go on without it."""
    _current.get().drop_out(reason)


class State:
    """What training needs to go on: every attribute whose name has no leading underscore.

    They are saved as deep copies, and reach other ranks as pickles, of which a rank loads only
    arrays, tensors, plain data and the classes in its own state. With them goes what the job keeps
    for compressed gradients.
    """

    def __init__(self, **values: Any) -> None:
        if taken := [name for name in values if name.startswith("_") or hasattr(State, name)]:
            raise ValueError(f"a state can't have an attribute called {taken[0]}; rename it")
        vars(self).update(values)
        self._callbacks: list[Callable[[], object]] = []
        self._step: int | None = None
        named.is_wanted = True
        self._saved, self._saved_gradients = self._snapshot(), self._read_gradients()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the state has no {name}; give it to {type(self).__name__}()")

    def __setattr__(self, name: str, value: Any) -> None:
        # Only so that type checkers allow any attribute.
        super().__setattr__(name, value)

    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _snapshot(self) -> Any:
        return copy.deepcopy(self._values())

    def _load(self, snapshot: Any) -> None:
        for name in self._values():
            delattr(self, name)
        vars(self).update(copy.deepcopy(snapshot))

    def _gradients(self) -> dict[Any, GradientState]:
        """The keys are the same on every rank, and text for bpsr.push_pull's names."""
        return {} if (job := _current.peek()) is None else dict(named.of(job))

    def _read_gradients(self) -> dict[Any, Saved]:
        job, states = _current.peek(), self._gradients()
        saved = read(states.values(), None if job is None else job.rank)
        return {key: each for key, each in zip(states, saved, strict=True) if each is not None}

    def _load_gradients(self, saved: Mapping[Any, Saved | None]) -> None:
        for key, state in self._gradients().items():
            state.load(None if isinstance(key, str) else saved.get(key), is_own=True)
        if (job := _current.peek()) is not None:
            for name in (key for key in saved if isinstance(key, str)):
                named.restore(job, name, saved[name])

    def _own_snapshots(self) -> Iterator[object]:
        yield self._saved
        yield self._snapshot()

    def _load_pickle(self, data: Any, sender: int, outside: Sequence[object] = ()) -> Any:
        remedy = "give the state that class from the start, in an attribute such as kinds=[Best]"
        return _pickles.load(data, sender, self._own_snapshots(), remedy, outside=outside)

    def _broadcast(self, value: T, root: int) -> T:
        return broadcast_state(value, root, "bpsr.elastic", load=self._load_pickle)

    def _forget_job(self) -> None:
        """Drops whatever a framework still holds of the step that failed."""

    def _settle(self) -> None:
        """Makes the ranks' states one, if training lets them differ. Every rank calls it, and its
        next call waits for all, so none trains on while another is still in this."""

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run on every rank, newcomers too, when it has the state of a new generation."""
        self._callbacks.extend(callbacks)

    def reset(self) -> None:
        """For subclasses: runs just before the callbacks."""

    def on_reset(self) -> None:
        self.reset()
        for callback in self._callbacks:
            callback()

    def save(self) -> None:
        """Keeps a copy in memory, for restore."""
        self._saved, self._saved_gradients = self._snapshot(), self._read_gradients()

    def restore(self) -> None:
        """Goes back to the last copy."""
        self._load(self._saved)
        self._load_gradients(self._saved_gradients)

    def sync(self) -> None:
        """Gives every rank the state of the one that is furthest on, and saves it."""
        job = _current.get()
        holder = job.generation().holder
        gradients = self._read_gradients()
        own = (
            (self._step or 0, self._snapshot(), gradients) if job.rank == holder else (0, None, {})
        )
        step, snapshot, leaders = self._broadcast(own, holder)
        self._load(snapshot)
        self._load_gradients({key: following(gradients.get(key), leaders[key]) for key in leaders})
        self.save()
        self._step = step

    def _count_step(self) -> None:
        if generation().number > 0:
            self._settle()
        self.save()
        # What was never synchronized must not pass for the job's state.
        if self._step is not None:
            self._step += 1

    def commit(self) -> None:
        """Every rank calls it between the same two steps. It saves, and admits newcomers."""
        self._count_step()
        admit()

    def check_host_updates(self) -> None:
        """As commit, but it saves only if there are newcomers."""
        if count := _count_newcomers():
            self._count_step()
        _make_way_for(count)


def is_retryable(error: Error) -> bool:
    """For bindings: whether regrouping is the answer to it."""
    job = _current.peek()
    return (
        error.status in (Status.REGROUP, Status.LEFT)
        and job is not None
        and job.generation().number > 0
    )


def _check_place(call: int) -> None:
    """A newcomer starts at the top of the program, wherever the job has got to."""
    own = generation()
    if own.number == 0:
        return
    theirs = int(broadcast(np.array([call], np.int64), own.holder, name="bpsr.elastic")[0])
    if theirs != call:
        reason = (
            f"this rank is in call {call} of a function under elastic.run, but the job is in call "
            f"{theirs}; put all of the training in one call"
        )
        drop_out(reason)
        raise Error(reason, Status.MISMATCH)


def run(function: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Decorates a training function whose first argument is a State.

    It calls the function with the state synchronized. Whenever the job's members change, it
    regroups, goes back to the last commit, and calls the function again.
    """

    @functools.wraps(function)
    def retrying(state: S, /, *arguments: P.args, **options: P.kwargs) -> T:
        if not isinstance(state, State):
            raise ValueError(f"the first argument is a {type(state).__name__}; give the State")
        is_new_generation = generation().number > 1
        call = _runs_finished.get(_current.get(), 0) + 1
        while True:
            results: list[T] = []
            try:
                _check_place(call)
                state.sync()
                if is_new_generation:
                    state.on_reset()
                results.append(function(state, *arguments, **options))
                _finish(state)
                _runs_finished[_current.get()] = call
                return results[0]
            except Error as error:
                if not is_retryable(error):
                    raise
            except SystemExit as exit:
                if exit.code not in (None, 0) and _current.peek() and generation().number > 0:
                    drop_out(f"it is exiting with {exit.code!r}")
                raise
            try:
                regroup(state._step)
            except Error as error:
                # Others have seen every rank finish, and have gone.
                if results and error.status == Status.LEFT:
                    return results[0]
                raise
            state._forget_job()
            state.restore()
            is_new_generation = True

    return retrying


def _finish(state: State) -> None:
    """A rank that left now might be the only one with the last step, which others have to redo."""
    if generation().number > 0:
        state._count_step()
        barrier(name="bpsr.elastic")
