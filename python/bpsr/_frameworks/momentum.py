"""Decides whether momentum is applied before compression, and warns where it should be."""

import numbers
from typing import Any, NamedTuple

from .._compression import Choice


class Held(NamedTuple):
    """The momentum that an optimizer holds."""

    optimizer: str
    coefficient: float
    is_sgd: bool
    obstacle: str | None = None
    """A setting whose meaning would change if momentum came before it."""


def coefficient_of(optimizer: Any, *attributes: str) -> float:
    """The first of these that it has. One that is not a number counts as 1, which can't move."""
    for attribute in attributes:
        value = getattr(optimizer, attribute, None)
        if value is not None:
            return float(value) if isinstance(value, numbers.Real) else 1.0
    return 0.0


def to_move(choice: Choice, held: Held) -> float:
    """If not 0, the push-pulls get it, and the optimizer must step without its own."""
    remedy = None
    if held.is_sgd and held.coefficient >= 1:
        remedy = "give it a constant momentum below 1"
    elif held.is_sgd and held.obstacle and not choice.move_momentum:
        remedy = f'drop {held.obstacle} or give "momentum": "nesterov" in compression_params'
    elif held.is_sgd and choice.moves_momentum:
        return held.coefficient
    if held.coefficient:
        choice.warn_of_momentum(held.optimizer, remedy)
    return 0.0


def stated(choice: Choice, momentum: float | None) -> float:
    """For a call that can't see the optimizer, and so takes momentum as an argument."""
    if momentum is None:
        choice.warn_of_momentum(None, "give momentum= here (0 for none) and use plain SGD")
    elif isinstance(momentum, int | float) and not 0 <= momentum < 1:
        raise ValueError(f"momentum is {momentum}; give at least 0, and less than 1")
    return 0.0 if momentum is None else momentum
