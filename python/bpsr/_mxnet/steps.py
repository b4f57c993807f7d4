"""The parts of a step that the trainer and the optimizer share."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import mxnet as mx
import numpy as np

from .._compression import Choice, Coding, decay_without_momentum
from .._elementwise import push_pull
from .._frameworks import lists, momentum, weights
from .._frameworks.states import States
from .._native import Rule
from . import memory


def taken_momentum(optimizer: Any, choice: Choice) -> float:
    is_sgd = isinstance(optimizer, mx.optimizer.SGD | mx.optimizer.NAG)
    return momentum.taken(choice, optimizer.momentum if is_sgd else None)


def extremes(value: float) -> tuple[float, float]:
    """The least and the most on any rank."""
    with lists.explaining_timeouts(lists.STEP):
        most, minus_least = push_pull(np.array([value, -value], np.float64), rule=Rule.MAX)
    return float(-minus_least), float(most)


def multiply(gradients: Iterable[Any], factor: float) -> None:
    """In place. MXNet would first round the factor to a gradient's type."""
    for gradient in gradients:
        host = memory.on_host(gradient)
        view = memory.view(host)
        wide = np.promote_types(view.dtype, np.float32)
        np.multiply(view, factor, out=view, dtype=wide, casting="same_kind")
        memory.write_back(host, gradient)


def common_rescale(gradients: Iterable[Any], own: float) -> float:
    """Gives a rescale_grad for all ranks, and makes the gradients suit it in place of their own.

    Gradients are sums over a batch, which the optimizer divides in its own precision: in float16
    small ones would vanish. Where batches differ, the smaller are therefore scaled up to the
    largest, or as far as float16 reaches.
    """
    least, most = extremes(own)
    if least == most:
        return own
    gradients = list(gradients)
    halves = (each.asnumpy() for each in gradients if each.dtype == np.float16)
    peak = max((np.abs(each[np.isfinite(each)]).max(initial=0) for each in halves), default=0)
    common = max(least, extremes(float(peak) * own)[1] / float(np.finfo(np.float16).max))
    multiply(gradients, own / common)
    return common


def exchange(
    states: States,
    gradients: Mapping[Any, Any],
    optimizer: Any,
    choice: Choice,
    rescale: float,
    skips_overflows: bool = False,
) -> None:
    """Averages in place. Each gradient leaves once the backward pass has written it.

    rescale is what the optimizer will multiply them by, which holds the loss scale.
    """
    taken = taken_momentum(optimizer, choice)
    coding = Coding(
        compression=choice.text,
        momentum=taken,
        learning_rate=float(optimizer.learning_rate) if taken else 0.0,
        loss_scale=abs(1 / rescale) if rescale else 0.0,
    )

    def operate(entries: list[lists.Entry]) -> None:
        entries = [
            dataclasses.replace(entry, owner=states, is_gradient=True, state=states.of(index))
            for entry, index in zip(entries, gradients, strict=True)
        ]
        lists.push_pull(None, entries, Rule.AVG, coding, skips_overflows)

    labels = [f"gradient_{index}" for index in gradients]
    memory.in_place(list(gradients.values()), labels, operate)


@contextlib.contextmanager
def without_taken_momentum(optimizer: Any, choice: Choice) -> Iterator[None]:
    """Only for the update, so that the optimizer is saved as it would be."""
    if not (taken := taken_momentum(optimizer, choice)):
        yield
        return
    kept = optimizer.momentum, optimizer.wd
    optimizer.momentum, optimizer.wd = 0.0, decay_without_momentum(optimizer.wd, taken)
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
