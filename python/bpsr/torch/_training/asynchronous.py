"""An optimizer that waits for no other rank."""

import contextlib
from collections.abc import Callable
from typing import Any

from ... import _current
from .distributed import Distributed
from .process_sets import current_job
from .shared_weights import SharedWeights


class Asynchronous(Distributed):
    """Steps on this rank's own gradients, and trades that step for the servers' weights.

    Its reducer is paused for good: it names the parameters, and keeps earlier ones off them.
    """

    _weights: SharedWeights

    def synchronize(self) -> None:
        """Does nothing, since gradients are not averaged."""

    def _share(self, again: bool = False) -> None:
        self._track()
        if not (reducer := self._reducer).is_outside:
            group = reducer.process_set.group()
            self._weights.share(group, reducer.parameters(), reducer.census_name, again)

    def _updating(self) -> contextlib.AbstractContextManager[None]:
        # Not before, since scripts load checkpoints after wrapping the optimizer.
        self._share()
        return contextlib.nullcontext() if self._reducer.is_outside else self._weights.updating()

    def share_weights(self) -> None:
        """The servers and all ranks take rank 0's weights. Every rank calls it."""
        self._share(again=True)

    def pull_weights(self) -> None:
        """Takes the servers' weights without a step, though it counts as one for staleness."""
        with self._updating():
            pass

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        self._opt_called = True
        arguments = () if closure is None else (closure,)
        with self._updating():
            loss = self._plain_class.step(self, *arguments, **options)
        self._reducer.count_step()
        return loss


def is_job_asynchronous() -> bool:
    """Only an optimizer that is synchronous may be wrapped before init."""
    return _current.setting("BYTEPS_ENABLE_ASYNC") == "1" and current_job().info().asynchronous
