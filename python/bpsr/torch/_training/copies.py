"""Tells a program that trains with a copy of a distributed optimizer that the copy is plain.

Wrapping it again unasked would hang a program that uses its copy on one rank alone.
"""

import functools
import warnings

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _current

MARK = "_was_distributed"
"""An attribute of such a copy."""


def _warn(optimizer: Optimizer, *_: object) -> None:
    if getattr(optimizer, MARK, False) and (job := _current.peek()) is not None and job.size > 1:
        delattr(optimizer, MARK)
        warnings.warn(
            "this optimizer is a pickle or copy of a DistributedOptimizer, and averages nothing; "
            "wrap it in DistributedOptimizer again",
            stacklevel=3,
        )


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_warn)
