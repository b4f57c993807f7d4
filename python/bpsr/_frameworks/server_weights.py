"""The weights that the servers hold for a group of ranks, in asynchronous training.

The servers only add a vector to a tensor and answer with the sum. All else is built on that, with
small tensors beside the weights.
"""

import concurrent.futures
import contextlib
import dataclasses
import random
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import _ending, _failures
from .._arrays import Array, address, element_type
from .._call import UNCOUNTED
from .._job import Group, Handle
from .._native import MOST_URGENT, Error, Type
from . import basics
from .changes import Change, differing, digest, narrowed, widened

_LOCK = "asynchronous weights [lock]"
"""How many ranks hold or try for the lock, and how many changes have been made."""
_LEAVERS = "asynchronous weights [leavers]"
"""How many ranks have left, and then the digest of the weights that each took away."""
_LAST = "{} [last change]"
"""Its number, the digest of the weights that its rank had made, and 1 if it carried steps."""
_CARRIED = "{} [carried steps]"
"""The other ranks' steps that the last change left on top of those weights."""


class Step(NamedTuple):
    """A tensor as it was just before the optimizer's update, and just after."""

    before: Array
    after: Array
    was_written: bool = False
    """The program has assigned to it, perhaps the values that it had.

    A rank that loads its own checkpoint changes nothing, but the others that load it must hear
    that it is no change of theirs alone.
    """


@dataclasses.dataclass
class _Held:
    pulled: Array
    """What the servers last answered."""
    changes_seen: float
    """At least this many of the group's changes had been made by then."""
    was_changed: bool = False
    """Before that trade."""


def _vector(array: Array) -> Array:
    """Row-major, since no rank checks another's layout."""
    vector = np.ascontiguousarray(array).reshape(-1)
    if vector.dtype.kind == "c":
        return vector.view(vector.real.dtype)
    return vector.view(np.uint16) if vector.dtype.name == "bfloat16" else vector


def _answers(handles: Mapping[str, Handle[Array]]) -> dict[str, Array]:
    concurrent.futures.wait(handles.values())
    return {name: handle.wait() for name, handle in handles.items()}


class ServerWeights:
    """Arrays have a floating-point or complex type, and uint16 stands for bfloat16.

    Nothing that is passed in is written or kept. Results are vectors that must not be written.
    """

    def __init__(self, group: Group) -> None:
        """Waits for all ranks."""
        self.group = group
        self._held: dict[str, _Held] = {}
        self._received: set[int] = set()
        self._has_pulled_last = False
        counters = {_LOCK: np.zeros(2), _LEAVERS: np.zeros(1 + group.size)}
        _answers({name: self._start(name, each, None) for name, each in counters.items()})

    def _start(self, name: str, vector: Array, staleness: int | None = UNCOUNTED) -> Handle[Array]:
        """Adds vector, or with a staleness of None shares it. The answer is written over it."""
        kind = Type.BFLOAT16 if vector.dtype == np.uint16 else element_type(vector.dtype)[0]
        return self.group.submit(
            "share_weights" if staleness is None else "update_weights",
            *[address(vector)] * (1 if staleness is None else 2),
            *(vector.size, kind),
            finish=lambda: vector,
            name=name,
            priority=MOST_URGENT if name == _LOCK else 0,
            staleness=staleness or 0,
        )

    def _add(self, vectors: Mapping[str, Array], staleness: int = UNCOUNTED) -> dict[str, Array]:
        return _answers({name: self._start(name, v, staleness) for name, v in vectors.items()})

    def _count(self, holders: int = 0, changes: int = 0) -> Array:
        return self._start(_LOCK, np.array([holders, changes], np.float64)).wait()

    def holds(self, name: str, like: Array) -> bool:
        """Whether the name has been shared, with that size and type."""
        held, vector = self._held.get(name), _vector(like)
        if held is None:
            return False
        return held.pulled.dtype == vector.dtype and held.pulled.size == vector.size

    def is_changed(self, name: str, weights: Array) -> bool:
        """Since they were last pulled."""
        return self.holds(name, weights) and bool(
            differing(_vector(weights), self._held[name].pulled).any()
        )

    def note_received(self, weights: Array, name: str | None = None) -> None:
        """A broadcast has given this rank the root's weights, which lack other steps than its own
        did. Taken for a change, that difference would be added to the servers' weights.

        Without their name, they are known by their values at the next trade.
        """
        if name is None:
            self._received.add(digest(_vector(weights)))
        else:
            self._held[name].pulled = _vector(weights).copy()

    def share(self, weights: Mapping[str, Array], keeps_own: bool = False) -> dict[str, Array]:
        """The servers take rank 0's, which this gives. All ranks' trades of them must have ended.

        keeps_own: this rank's next step starts from its own weights, and that is no change.
        """
        changes, handles = self._count()[1], {}
        for name, array in weights.items():
            vector = _vector(array).copy()
            beside = {_LAST.format(name): np.zeros(3), _CARRIED.format(name): np.zeros_like(vector)}
            for each, value in {**beside, name: vector}.items():
                handles[each] = self._start(each, value, None)
        answers = _answers(handles)
        for name, array in weights.items():
            self._held[name] = _Held(_vector(array).copy() if keeps_own else answers[name], changes)
        return {name: answers[name] for name in weights}

    def trade(self, steps: Mapping[str, Step], staleness: int = 0) -> dict[str, Array]:
        """Adds the steps to the servers' weights, and gives those.

        Where a step doesn't start from what this rank was last given, the program has changed the
        weights, and that is kept too; docs/asynchronous.md gives the rules.
        """
        changes, deltas = {}, {}
        with np.errstate(all="ignore"):
            for name, step in steps.items():
                if not self.holds(name, step.before):
                    raise Error(
                        f"{name} has changed its size or type since it was shared; wrap a new "
                        "optimizer for it, on every rank"
                    )
                before, pulled = _vector(step.before), self._held[name].pulled
                is_received = bool(self._received) and digest(before) in self._received
                if step.was_written or (not is_received and differing(before, pulled).any()):
                    changes[name] = Change(pulled, before)
                deltas[name] = widened(_vector(step.after)) - widened(before)
            self._has_pulled_last = not any(delta.any() for delta in deltas.values())
            if changes:
                with self._next_change() as number:
                    for name, remainder in self._apply(changes, number).items():
                        deltas[name] += remainder
            deltas = {n: narrowed(d, self._held[n].pulled.dtype) for n, d in deltas.items()}
        self._received.clear()
        seen = self._count()[1]
        answers = self._add(deltas, staleness)
        self._held |= {name: _Held(each, seen, name in changes) for name, each in answers.items()}
        return answers

    @contextlib.contextmanager
    def _next_change(self) -> Iterator[float]:
        """Keeps out other changes, but no steps. Gives this one's number."""
        pause, has_lock = 1e-3, False
        while True:
            attempt = self._start(_LOCK, np.array([1.0, 0.0]))
            try:
                holders, changes = attempt.wait()
                if has_lock := bool(holders == 1):
                    yield changes + 1
                    return
            finally:
                self._count(-1, has_lock)
            # Not the module's generator, which programs seed alike and expect to be theirs.
            time.sleep(random.SystemRandom().uniform(0, pause))
            pause = min(2 * pause, 0.01 * self.group.size)

    def _apply(self, changes: Mapping[str, Change], number: float) -> dict[str, Array]:
        """Gives what rounding has left undone, as when small values replace large ones."""
        blanks = {name: np.zeros_like(change.made) for name, change in changes.items()}
        now = self._add(blanks | {_LAST.format(name): np.zeros(3) for name in changes})
        for name, change in changes.items():
            if (np.isfinite(widened(change.made)) & ~np.isfinite(widened(now[name]))).any():
                raise Error(
                    f"the servers' {name} holds NaN or infinity, which no rank alone can replace; "
                    "call the optimizer's share_weights() on every rank, or restart the job"
                )
        targets, records = {}, {}
        for name, change in changes.items():
            last, made = now[_LAST.format(name)], digest(change.made)
            is_contested = last[0] > self._held[name].changes_seen
            carried = self._take_carried(name, change.made) if last[2] else 0
            if is_contested and last[1] == made:
                # Ranks that agree on every value have set them, as from a checkpoint, so the
                # steps that were taken on the old values must go.
                targets[name], record = widened(now[name]) - carried, [last[0], made, 0]
            else:
                targets[name] = change.applied_to(now[name], is_contested)
                carried = targets[name] - widened(change.made)
                # What is done after every step loads no checkpoint, and is spared the traffic.
                # After another's change, some of the steps were taken on its new values.
                is_rare = not self._held[name].was_changed and not is_contested
                if keeps := is_rare and carried.any() and np.isfinite(carried).all():
                    records[_CARRIED.format(name)] = narrowed(carried, change.made.dtype)
                record = [number, made, keeps]
            records[_LAST.format(name)] = np.array(record, np.float64) - last
        deltas, remainders = {}, {}
        for name, target in targets.items():
            old, dtype = widened(now[name]), now[name].dtype
            deltas[name] = narrowed(target - old, dtype)
            remainders[name] = target - widened(narrowed(old + widened(deltas[name]), dtype))
        self._add(deltas | records)
        return remainders

    def _take_carried(self, name: str, like: Array) -> Array:
        """Leaves zeros in their place."""
        carried = widened(self._start(_CARRIED.format(name), np.zeros_like(like)).wait())
        self._start(_CARRIED.format(name), narrowed(-carried, like.dtype)).wait()
        return carried

    def report_unpulled(self) -> None:
        """As this rank leaves. The last to do so knows the final weights, and who has them."""

        def digest_of(weights: Sequence[Array]) -> int:
            return digest(np.array([digest(each) for each in weights], np.int64))

        names, rank = sorted(self._held), self.group.rank
        entry = np.zeros(1 + self.group.size)
        # Scripts save on rank 0, unless another rank has asked for the weights.
        if rank == 0 or self._has_pulled_last:
            entry[1 + rank] = digest_of([self._held[name].pulled for name in names])
            self._add({_LEAVERS: entry.copy()})
        entry[:] = [1] + [0] * self.group.size
        if self._add({_LEAVERS: entry})[_LEAVERS][0] < self.group.size:
            return
        blanks = {name: np.zeros_like(self._held[name].pulled) for name in names}
        final = self._add(blanks | {_LEAVERS: np.zeros_like(entry)})
        if digest_of([final[name] for name in names]) not in final[_LEAVERS][1:]:
            warnings.warn(
                f"asynchronous training has ended with steps that rank {self.group.ranks[0]} "
                "never pulled, so any weights that it has saved lack them; after the last step, "
                "let all ranks meet in join() or a barrier, and call the optimizer's "
                "pull_weights() before saving",
                stacklevel=1,
            )


_of_groups: dict[tuple[int, ...], ServerWeights] = {}
_of_groups_lock = threading.Lock()


def existing(group: Group) -> ServerWeights | None:
    weights = _of_groups.get(group.ranks)
    return weights if weights is not None and weights.group.job is group.job else None


def of(group: Group) -> ServerWeights:
    """The first call for a group's ranks in a job waits for all of them."""
    with _of_groups_lock:
        if (weights := existing(group)) is None:
            weights = _of_groups[group.ranks] = ServerWeights(group)
        if leave not in basics.before_leaving:
            basics.before_leaving.append(leave)
        return weights


@_ending.finish_at_exit
def leave() -> None:
    """Before the job is left, which ends the servers' weights."""
    while _of_groups:
        _, weights = _of_groups.popitem()
        try:
            if weights.group.job.is_open:
                weights.report_unpulled()
        except Error as error:
            # The job has failed, which is for shutdown to raise.
            _failures.note(error)
