"""Tells the library which of torch's sums are FSDP2's gradients, for BPSR_COMPRESSION.

The library warns of a variable that compresses nothing. Where the cause is known here, this names
it instead.
"""

import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..._compression import Choice

# Each makes one call, on gradients alone. Not every version of torch has them all.
_REDUCERS = ("DefaultReduceScatter", "ProcessGroupAllocReduceScatter", "DefaultAllReduce")

_is_gradient = contextvars.ContextVar("is_gradient", default=False)
_explained: set[str] = set()


def explain(where: str) -> None:
    """Rank 0 says, once, where the variable has no effect."""
    if where not in _explained:
        _explained.add(where)
        message = f"BPSR_COMPRESSION has no effect on {where}"
        if dist.get_rank() == 0:
            warnings.warn(message, stacklevel=1)


def options() -> dict[str, Any]:
    """For the submit of the all-reduce or reduce-scatter that this thread is making."""
    if _is_gradient.get():
        if not (choice := Choice()).keeps_residuals:
            return {"gradient": True}
        explain(f"FSDP2, since {choice.method} would need error feedback; use bf16 or int8")
    # "none" keeps the library from saying it again.
    return {"compression": "none"} if _explained else {}


def _marking(reduce: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reduce)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        token = _is_gradient.set(True)
        try:
            return reduce(*arguments, **keywords)
        finally:
            _is_gradient.reset(token)

    return replacement


@functools.cache
def _watch_fsdp() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    for name in _REDUCERS:
        if (reducer := getattr(_fsdp_collectives, name, None)) is not None:
            reducer.__call__ = _marking(reducer.__call__)


def watch() -> None:
    """Call it after joining. FSDP is slow to import, so a job that doesn't compress is spared."""
    if Choice().compresses:
        _watch_fsdp()
