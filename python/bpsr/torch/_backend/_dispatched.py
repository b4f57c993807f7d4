"""The backend that torch's dispatcher calls."""

import datetime
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._job import Job
from . import NAME, _membership, _work
from ._group import Communicator, communicator_of
from ._membership import Membership
from ._untraced import untraced

# Untyped, because torch's stubs declare only some of its methods.
_Base: Any = dist.BackendBase  # type: ignore[attr-defined]


@untraced
class Backend(Communicator, _Base):  # type: ignore[misc]
    supports_splitting = True

    def __init__(self, membership: Membership, *, is_default: bool = False) -> None:
        _Base.__init__(self, membership.group.rank, membership.group.size)
        self._open(membership, is_default=is_default)

    def getBackendName(self) -> str:
        # torch keeps a flight recorder for each name, and its tools read Gloo's by default.
        caller = sys._getframe().f_back
        is_recorder = (
            caller is not None and caller.f_code.co_name == "_maybe_attach_flight_recorder"
        )
        return "gloo" if is_recorder else NAME

    @property
    def options(self) -> Any:
        return _Base.Options(NAME, datetime.timedelta(seconds=self._membership.timeout))

    def split(self, store: object, ranks: Sequence[int], opts: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        return Backend(
            self._membership.split(ranks, opts.group_name, opts._timeout.total_seconds())
        )

    def perform_nocolor_split(self, device: torch.device) -> None:
        """With a device_id, new_group calls this on the ranks that it leaves out."""


def _job_of(group: dist.ProcessGroup) -> Job:
    if (communicator := communicator_of(group)) is None:
        raise AttributeError("only a process group of bpsr's has a job")
    return communicator.job


@functools.cache
def _extend_torch() -> None:
    dist.ProcessGroup.job = property(_job_of)  # type: ignore[attr-defined]
    _work.see_through_holders()


def create(options: Any, backend_options: object = None) -> Backend:
    _extend_torch()
    return Backend(_membership.join(options), is_default=not options.global_ranks_in_group)
