"""Gives each of torch's process groups a group of a job, and leaves the job after the last."""

import collections
import functools
import weakref
from typing import Any

import torch.distributed as dist

from ... import _current
from ..._job import Job
from ..._native import Error, Status
from . import _rendezvous

# torch reuses its groups' names after a destroy, which the job outlives if something else uses it.
_uses: weakref.WeakKeyDictionary[Job, collections.Counter[object]] = weakref.WeakKeyDictionary()


class Membership:
    """options is what torch gives a backend's factory."""

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        # torch lists no ranks for the default group.
        self.is_default = not options.global_ranks_in_group
        ranks = tuple(options.global_ranks_in_group or range(size))
        place = (rank, size) if self.is_default else (dist.get_rank(), dist.get_world_size())
        join = functools.partial(
            _rendezvous.join, options.store, rank, size, options.timeout.total_seconds()
        )
        self._user: str | None = f"torch.distributed {id(self)}"
        if _current.peek() is not None or ranks == tuple(range(place[1])):
            job = _current.acquire(self._user, lambda: join(may_use_daemons=True))
            if (job.rank, job.size) != place:
                _current.release(self._user, raises=False)
                raise Error(
                    f"this process is rank {place[0]} of {place[1]} to torch, but has joined a "
                    f"bpsr job as rank {job.rank} of {job.size}; call init_process_group first",
                    Status.CONFIG,
                )
        else:
            # The default group is another backend's, and only the members get here.
            self._user = None
            job, ranks = join(may_use_daemons=False), tuple(range(size))
        uses = _uses.setdefault(job, collections.Counter())
        key = (options.group_id, ranks)
        uses[key] += 1
        self.group = job.group(ranks, f"torch.distributed {options.group_id} {uses[key]}")
        self.is_open = True

    def leave(self) -> None:
        """It doesn't raise, which would leave torch with a group that is half destroyed."""
        if not self.is_open:
            return
        self.is_open = False
        if self._user is None:
            self.group.job.leave()
        else:
            _current.release(self._user, raises=False)
