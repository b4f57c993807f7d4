"""Asynchronous training: a rank steps by itself, and trades its step for the servers' weights."""

import re
from collections.abc import Sequence
from typing import Any

from .. import _current, _elementwise
from .._arrays import Array
from .._compression import Choice
from .._job import Group, Handle
from .._native import Error, Rule, Status
from . import lists
from .basics import current_job
from .names import current_names


def refuse_compression(choice: Choice, way_out: str = "unset BYTEPS_ENABLE_ASYNC") -> None:
    if choice.text is not None and choice.compresses:
        raise ValueError(
            "asynchronous training sends no gradients to compress; drop compression_params, or "
            + way_out
        )


def meet(group: Group, name: str | None, staleness: int = 0) -> None:
    """Waits for all ranks. One with no bound would hold up those with one until they timed out."""
    # The library has accepted the text, which may have blanks and quotes around it.
    own = staleness or int(re.sub(r"\D", "", _current.setting("BPSR_STALENESS")) or 0)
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


def trade(entries: Sequence[lists.Entry]) -> list[Array]:
    """Each entry lends its weights as they were before this rank's step, and as they are now.

    The servers' weights are written over the second. The first trade of a tensor waits for all
    ranks, since the servers start from rank 0's old weights. No later one waits for any.
    """
    shared = current_names().shared

    def start(entry: lists.Entry, name: str, loan: lists.Loan) -> tuple[list[Handle[Any]], Any]:
        before, after = loan
        assert after is not None
        if name not in shared:
            meet(current_job().world, f"{name} [staleness]")
            _elementwise.share_weights(before, name)
            shared.add(name)
        after -= before
        handle = _elementwise.update_weights_async(after, name, out=after)
        return [handle], handle.wait

    return lists.run_all(entries, start)
