"""The class that users see."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ... import _ending
from . import checkpoint, hooks, options
from .replica import Progress, Replica
from .weights import Weights


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap the optimizer whose step has the hooks."""
    inner = getattr(optimizer, "optimizer", None)
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer


def _warn_if_unfinished(progress: Progress, saved_at: list[int]) -> None:
    if progress.clock > 0 and [progress.steps] != saved_at and not _ending.is_failing():
        warnings.warn("DiLoCo ends with replicas that differ; call its finish()", stacklevel=1)


class DiLoCo:
    """Trains replicas that each step by themselves, and average their changes rarely.

    Every rank makes one, which gives it rank 0's weights and hooks optimizer.step(). docs/diloco.md
    has the method and the options. group is bpsr's or torch's, and None for all ranks.
    """

    __module__ = "bpsr.torch"

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        every: int = 50,
        *,
        outer_lr: float = 0.5,
        outer_momentum: float = 0.9,
        streaming: bool = True,
        fragments: int | None = None,
        delay: int | None = None,
        alpha: float | None = None,
        compression: str | None = "dithering:7",
        group: Any = None,
    ) -> None:
        chosen = options.choose(
            every=every,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            streaming=streaming,
            fragments=fragments,
            delay=delay,
            alpha=alpha,
            compression=compression,
        )
        given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        *others, last = map(_innermost, given)
        self._replica = Replica(Weights(model, [*others, last]), chosen, group)
        for other in others:
            hooks.attach(other, self._replica.begin, lambda: None)
        hooks.attach(last, self._replica.begin, self._replica.count_step)
        self._saved_at = [0]
        weakref.finalize(self._replica, _warn_if_unfinished, self._replica.progress, self._saved_at)

    @property
    def steps(self) -> int:
        """This replica's so far. A newcomer to an elastic job starts with the others'."""
        return self._replica.progress.steps

    @property
    def waited_seconds(self) -> float:
        """For averages that were late, because of the network or of a slower replica."""
        return self._replica.waited_seconds

    def skip(self) -> None:
        """Call it in place of an optimizer.step() that the loop leaves out."""
        self._replica.begin()
        self._replica.count_step()

    def finish(self) -> None:
        """Every rank calls it, and then all hold the same weights. Training may go on after it."""
        weights = self._replica.weights
        if self.steps == 0 and any(each.grad is not None for each in weights.trained.values()):
            warnings.warn("DiLoCo has seen no step; give it the loop's optimizer", stacklevel=2)
        weights.reshard()
        self._replica.finish()

    def global_weights(self) -> dict[str, torch.Tensor]:
        """Copies in host memory, of the trained parameters or this rank's shards of them."""
        runs = self._replica.runs
        found = {name: each for run in runs for name, each in run.global_weights().items()}
        return {name: found[name] for name in self._replica.weights.trained}

    def state_dict(self) -> dict[str, Any]:
        """It waits for the averages in flight, and for no call of another rank's."""
        self._saved_at[0] = self.steps
        return checkpoint.save(self._replica)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Once training has begun, every rank must call it."""
        self._replica.weights.reshard()
        checkpoint.load(self._replica, state_dict)
        self._saved_at[0] = self.steps
