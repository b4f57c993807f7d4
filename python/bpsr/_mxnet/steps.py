"""The parts of a step that the trainer and the optimizer share."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import mxnet as mx
import numpy as np

from .._compression import Choice, Coding, decay_without_momentum
from .._frameworks import lists, momentum, weights
from .._native import Rule
from . import memory


def momentum_to_move(optimizer: Any, choice: Choice) -> float:
    held = momentum.Held(
        type(optimizer).__name__,
        momentum.coefficient_of(optimizer, "momentum", "beta1"),
        isinstance(optimizer, mx.optimizer.SGD | mx.optimizer.NAG),
        "clip_gradient" if optimizer.clip_gradient else None,
    )
    return momentum.to_move(choice, held)


def exchange(
    owner: object,
    gradients: Mapping[Any, Any],
    rule: Rule,
    optimizer: Any,
    choice: Choice,
    loss_scale: float = 0.0,
) -> None:
    """In place. Each gradient leaves once the backward pass has written it."""
    coding = Coding(
        compression=choice.text,
        momentum=momentum_to_move(optimizer, choice),
        learning_rate=float(optimizer.learning_rate),
        loss_scale=loss_scale,
    )
    memory.in_place(
        list(gradients.values()),
        [f"gradient_{index}" for index in gradients],
        lambda entries: lists.push_pull(None, entries, rule, coding),
        owner,
        are_gradients=True,
    )


@contextlib.contextmanager
def without_moved_momentum(optimizer: Any, choice: Choice) -> Iterator[None]:
    """Only for the update, so that the optimizer is saved as it would be."""
    if not (moved := momentum_to_move(optimizer, choice)):
        yield
        return
    kept = optimizer.momentum, optimizer.wd
    optimizer.momentum, optimizer.wd = 0.0, decay_without_momentum(optimizer.wd, moved)
    try:
        yield
    finally:
        optimizer.momentum, optimizer.wd = kept


@contextlib.contextmanager
def trading_weights(
    owner: object, arrays: Mapping[Any, Any], optimizer: Any, choice: Choice
) -> Iterator[None]:
    """Around an update by this rank's own gradients, in asynchronous training."""
    weights.refuse_compression(choice)
    if optimizer.multi_precision and any(each.dtype == np.float16 for each in arrays.values()):
        raise ValueError(
            "multi_precision's own copy of the weights would undo the other ranks' steps; turn it "
            "off, or unset BYTEPS_ENABLE_ASYNC"
        )

    def entry(index: Any, old: Any, host: Any) -> lists.Entry:
        return lists.Entry(
            f"weight_{index}", "weights", lambda: (memory.view(old), memory.view(host)), owner
        )

    before = [memory.on_host(array).copy() for array in arrays.values()]
    yield
    # Copies, since they hold only the step until the servers answer, which they may never do.
    hosts = [memory.on_host(array).copy() for array in arrays.values()]
    weights.trade(list(map(entry, arrays, before, hosts)))
    for host, array in zip(hosts, arrays.values(), strict=True):
        memory.write_back(host, array)
