"""Asynchronous training: a rank steps by itself, and trades its step for the servers' weights."""

from collections.abc import Sequence
from typing import Any

from .. import _elementwise
from .._arrays import Array
from .._compression import Choice
from .._job import Handle
from . import lists
from .names import current_names


def refuse_compression(choice: Choice) -> None:
    if choice.text is not None and choice.compresses:
        raise ValueError(
            "asynchronous training sends no gradients to compress; drop compression_params, or "
            "unset BYTEPS_ENABLE_ASYNC"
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
            _elementwise.share_weights(before, name)
            shared.add(name)
        after -= before
        handle = _elementwise.update_weights_async(after, name, out=after)
        return [handle], handle.wait

    return lists.run_all(entries, start)
