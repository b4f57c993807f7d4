"""Asynchronous training: a rank steps by itself, and trades its step for the servers' weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _elementwise
from .._arrays import Array
from .._compression import Choice
from .._job import Group, Handle
from .._native import Error, Rule, Status
from . import lists, server_weights
from .basics import current_job
from .names import current_names
from .server_weights import Step


def refuse_compression(choice: Choice, way_out: str = "unset BYTEPS_ENABLE_ASYNC") -> None:
    if choice.text is not None and choice.compresses:
        raise ValueError(
            "asynchronous training sends no gradients to compress; drop compression_params, or "
            + way_out
        )


def meet(group: Group, name: str | None, staleness: int = 0) -> None:
    """Waits for all ranks. One with no bound would hold up those with one until they timed out."""
    own = staleness or int(group.job.setting("BPSR_STALENESS"))
    try:
        most, minus_least = _elementwise.push_pull(
            [own, -own], name=name, rule=Rule.MAX, group=group
        )
    except Error as error:
        if error.status != Status.MISMATCH:
            raise
        raise Error(
            "this rank's optimizer is asynchronous, and another's is not; give every rank the "
            f"same asynchronous=, and wrap optimizers in the same order ({error})",
            error.status,
        ) from None
    if most != -minus_least:
        raise Error(
            f"staleness is {-minus_least or 'unbounded'} on one rank and {most} on another; give "
            "every rank the same",
            Status.MISMATCH,
        )


def write(vector: Array, array: Array) -> None:
    """Gives an array the weights that ServerWeights has answered with."""
    np.copyto(array, vector.view(array.dtype).reshape(array.shape))


def trade(entries: Sequence[lists.Entry]) -> list[Array]:
    """Each entry lends its weights as they were just before this rank's step, and as they are now.

    The servers' weights are written over the second, which this gives. The first trade of a tensor
    waits for all ranks, since the servers start from rank 0's old weights. No later one waits for
    another rank's step.

    If the first differs from what the last trade of that name gave, the program has changed the
    weights, and the change is kept. So a tensor must keep its name, and get all of each answer.
    A trade whose steps are all zero is a pull. basics.shutdown, and exiting, warn of steps that
    were never pulled.
    """
    steps: dict[str, Step] = {}

    def collect(entry: lists.Entry, name: str, loan: lists.Loan) -> tuple[list[Handle[Any]], Any]:
        before, after = loan
        assert after is not None
        steps[name] = Step(before, after)
        return [], lambda: after

    results = lists.run_all(entries, collect)
    world, shared = current_job().world, current_names().shared
    new = {name: step.before for name, step in steps.items() if name not in shared}
    for name in new:
        meet(world, f"{name} [staleness]")
    servers = server_weights.of(world)
    if new:
        servers.share(new, keeps_own=True)
        shared.update(new)
    for name, vector in servers.trade(steps).items():
        write(vector, steps[name].after)
    return results
