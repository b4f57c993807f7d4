"""Gives each of torch's process groups a group of a job, and leaves the job after the last."""

import collections
import concurrent.futures
import contextlib
import functools
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ... import _current, _ending, _failures, _waiting
from ..._job import Group, Handle, Job
from ..._native import Error, Status
from . import _order, _rendezvous
from ._sends import Sends

# So that a call's own timeout, which names the late ranks, comes before that of finishing.
_SLACK_S = 1.0
_POLL_S = 0.005

# A job knows a group by its ranks and name. torch reuses names after a destroy, which the job
# outlives if something else uses it.
_uses: weakref.WeakKeyDictionary[Job, collections.Counter[object]] = weakref.WeakKeyDictionary()
_open: list["Membership"] = []


class Membership:
    """is_shared tells the process's job from one that only torch's groups use."""

    def __init__(
        self, job: Job, is_shared: bool, ranks: Sequence[int], name: str, timeout: float
    ) -> None:
        self.job, self._is_shared, self.timeout = job, is_shared, timeout
        uses = _uses.setdefault(job, collections.Counter())
        uses[tuple(ranks)] += 1
        self.name = f"torch.distributed {name} {uses[tuple(ranks)]}"
        self._group: Group | None = job.group(ranks, self.name)
        self._after_leaving = weakref.ref(self._group)
        self.order = _order.Order()
        self.collectives: set[Handle[Any]] = set()
        """Those in flight."""
        self.sends = Sends(job, tuple(ranks), self.name)
        if is_shared:
            _current.acquire(self._user)
        _open.append(self)

    @property
    def _user(self) -> str:
        return f"torch.distributed {id(self)}"

    @property
    def group(self) -> Group:
        # torch destroys its groups one by one, while a later one's callbacks may need this one.
        group = self._group or (self._after_leaving() if _order.in_callback() else None)
        if group is None:
            raise Error("the process group has been destroyed; make another", Status.CANCELLED)
        return group

    def split(self, ranks: Sequence[int], name: str, timeout: float) -> "Membership":
        """ranks are in this group's numbers."""
        members = [self.group.ranks[rank] for rank in ranks]
        return Membership(self.job, self._is_shared, members, name, timeout)

    def finish(self) -> list[Handle[Any]]:
        """Waits for the collectives and their callbacks, and gives the calls that it waited for."""
        awaited: list[Handle[Any]] = []
        deadline = time.monotonic() + self.timeout + _SLACK_S
        while self.job.is_open:
            # Before the calls, which a callback may add to as it ends.
            callbacks = _order.ends_of(self.order.callbacks())
            calls = [each for each in self.collectives.copy() if not each.done()]
            if not calls and not callbacks:
                # A blocking call has no future to wait for, and its own timeout ends it.
                if self._group is None or not _waiting.is_any_waiting(self._group):
                    break
                time.sleep(_POLL_S)
            awaited += calls
            both: list[Any] = [*calls, *callbacks]
            if concurrent.futures.wait(both, deadline - time.monotonic()).not_done:
                reason = f"the process group's calls and callbacks didn't end in {self.timeout:g} s"
                _failures.note(Error(f"{reason}; wait for them before leaving", Status.TIMEOUT))
                self.abort(reason)
                break
        return awaited

    def abort(self, reason: str) -> None:
        if self._group is not None:
            with contextlib.suppress(Error):
                self._group.abort(reason)

    def abort_job(self, reason: str) -> None:
        if self._group is not None:
            with contextlib.suppress(Error):
                self.job.abort(reason)

    def leave(self, *, finishes: bool) -> None:
        """It raises no failure, which would leave torch with a group that is half destroyed."""
        if self._group is None:
            return
        # Not the receives, since one may have been posted in case something comes.
        if finishes and self.job.is_open and not _ending.is_failing():
            for handle in (*self.finish(), *self.sends.finish()):
                # As in shutdown, a call that its peers left without making has been given up.
                if not handle.done() or getattr(handle.failure, "status", None) == Status.LEFT:
                    handle.add_done_callback(lambda done: _failures.dismiss(done.failure))
        _order.keep_for_callbacks(self._group)
        self._group = None
        _open.remove(self)
        if self._is_shared:
            _current.release(self._user, raises=False)
        elif not any(other.job is self.job for other in _open):
            self.job.leave()


def join(options: Any) -> Membership:
    """options is what torch gives a backend's factory."""
    rank, size, timeout = options.group_rank, options.group_size, options.timeout.total_seconds()
    # torch lists no ranks for the default group.
    ranks = options.global_ranks_in_group or list(range(size))
    place = (
        (dist.get_rank(), dist.get_world_size()) if options.global_ranks_in_group else (rank, size)
    )
    assemble = functools.partial(_rendezvous.join, options.store, rank, size, timeout)
    if _current.peek() is None and ranks != list(range(place[1])):
        # The default group is another backend's, and only the members get here.
        job = assemble(may_use_daemons=False)
        return Membership(job, False, range(size), options.group_id, timeout)
    user = "torch.distributed, joining"
    job = _current.acquire(user, lambda: assemble(may_use_daemons=True))
    try:
        if (job.rank, job.size) != place:
            raise Error(
                f"this process is rank {place[0]} of {place[1]} to torch, but has joined a "
                f"bpsr job as rank {job.rank} of {job.size}; call init_process_group first",
                Status.CONFIG,
            )
        return Membership(job, True, ranks, options.group_id, timeout)
    finally:
        _current.release(user, raises=False)


@_ending.finish_at_exit
def _finish_all() -> None:
    # Twice, since one group's callbacks may start calls on another.
    for membership in 2 * _open:
        membership.finish()
    for membership in _open.copy():
        if membership.job.is_open:
            membership.sends.finish()
