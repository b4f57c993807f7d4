"""Finds the loss scale of a tape's gradients, from the LossScaleOptimizer that will apply them."""

import weakref
from collections.abc import Sequence
from typing import Any

_scalers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""In the order in which they last scaled a loss."""


def note(optimizer: Any) -> None:
    _scalers.pop(id(optimizer), None)
    _scalers[id(optimizer)] = optimizer


def of(variables: Sequence[Any]) -> Any:
    """None if there is none. Before its first step, an optimizer doesn't know its variables."""
    scalers = list(_scalers.values())[::-1] if variables else []
    owners = [s for s in scalers if s._var_key(variables[0]) in s._trainable_variables_indices]
    owners += [each for each in scalers if not each.built]
    return owners[0].scale_loss(1.0) if owners else None
