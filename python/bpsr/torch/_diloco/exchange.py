"""One fragment's average, on its way."""

import dataclasses
from typing import Any

import numpy as np

from ..._arrays import Array
from ..._elementwise import push_pull_async
from ..._job import Handle
from .fragments import Fragment
from .peers import Peers


@dataclasses.dataclass
class Result:
    changes: list[Array]
    """For each run: the mean of those replicas that had any. Empty if none had."""
    is_anyone_training: bool
    has_newcomers: bool


@dataclasses.dataclass
class Exchange:
    deadline: int
    """The step of the schedule at which it is applied."""
    had_news: bool
    _result: Result | None = None
    _handles: list[Handle[Any]] = dataclasses.field(default_factory=list)
    _size: int = 0

    def start(self, fragment: Fragment, peers: Peers, compression: str, is_training: bool) -> None:
        """A replica that has finished goes on taking part, with zeros, until all have."""
        runs, everyone, self._size = fragment.runs, peers.everyone, peers.everyone.size
        changes = [run.change() if self.had_news else np.zeros_like(run.outer[0]) for run in runs]
        if not all(np.isfinite(change).all() for change in changes):
            raise FloatingPointError(
                "this replica has weights that are NaN or infinite, which DiLoCo won't spread to "
                "the others; lower the learning rate, or clip the gradients"
            )
        tally = np.array([self.had_news, is_training, peers.newcomers()], np.int32)
        self._handles.append(
            push_pull_async(tally, False, "DiLoCo's tally", group=everyone, timeout=peers.timeout)
        )
        for run, change in zip(runs, changes, strict=True):
            group = peers.holding(run.split)
            run.compression.attach(group, run.name)
            self._handles.append(
                push_pull_async(
                    change,
                    name=run.name,
                    out=change,
                    group=group,
                    timeout=peers.timeout,
                    compression=compression,
                )
            )

    def wait(self) -> Result:
        if self._result is None:
            (with_news, training, newcomers), *means = (each.wait() for each in self._handles)
            changes = [mean * (self._size / int(with_news)) for mean in means] if with_news else []
            self._result, self._handles = Result(changes, bool(training), bool(newcomers)), []
        return self._result
