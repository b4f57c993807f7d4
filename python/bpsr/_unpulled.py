"""Warns, as rank 0 leaves, of the updates to shared weights that it never pulled.

It can't tell of those that come after it has left. That would take a tensor that all ranks share,
and a rank in C shares none but its program's.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import _ending, _failures, _job
from ._arrays import Array, Output, address, element_type
from ._call import UNCOUNTED
from ._job import Group, Job
from ._native import Error


class _Pulled(NamedTuple):
    group: Group
    name: str
    dtype: np.dtype[Any]
    size: int
    checksum: int


_pulled: dict[Job, dict[object, _Pulled]] = {}


def _checksum(run: Array) -> int:
    """A sum of the bits, since a hash would be slower than the link."""
    data = run.reshape(-1).view(np.uint8)
    whole = data.size // 8 * 8
    return int(data[:whole].view(np.uint64).sum()) ^ int.from_bytes(data[whole:], "little")


def noting(group: Group, name: str, output: Output) -> Callable[[], Any]:
    """The finish of a call whose output gets the servers' weights."""
    if group.rank != 0:
        return output.finish

    def finish() -> Any:
        run = output.run
        for ended in [job for job in _pulled if not job.is_open]:
            del _pulled[ended]
        pulled = _Pulled(group, name, run.dtype, run.size, _checksum(run))
        _pulled.setdefault(group.job, {})[group._identity, name] = pulled
        return output.finish()

    return finish


def _has_changed(pulled: _Pulled) -> bool:
    weights = np.zeros(pulled.size, pulled.dtype)
    kind, parts = element_type(pulled.dtype)
    pulled.group.submit(
        "update_weights",
        *(address(weights), address(weights), weights.size * parts, kind),
        finish=lambda: weights,
        name=pulled.name,
        staleness=UNCOUNTED,
    ).wait()
    return _checksum(weights) != pulled.checksum


def _report(job: Job) -> None:
    # A pull would wait behind an update that a bound on staleness is holding.
    held = [] if job._in_flight else _pulled.pop(job, {}).values()
    try:
        name = next((each.name for each in held if _has_changed(each)), None)
    except Error as error:
        _failures.note(error)
        return
    if name is not None:
        warnings.warn(
            f"rank {job.rank} is leaving, but {name!r} has updates that it never pulled, so any "
            "weights that it has saved lack them; after the last update, let all ranks meet in "
            "join() or a barrier, and pull with an update of zeros",
            stacklevel=1,
        )


_job.before_leaving.append(_report)


@_ending.finish_at_exit
def _report_all() -> None:
    for job in [job for job in _pulled if job.is_open]:
        _report(job)
