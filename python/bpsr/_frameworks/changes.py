"""The arithmetic of a change that a rank makes to asynchronous weights between its steps.

Weights are vectors. bfloat16, which NumPy lacks, is held as its bits in uint16.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array


def widened(weights: Array) -> Array:
    """In a type to compute in."""
    if weights.dtype == np.uint16:
        return (weights.astype(np.uint32) << 16).view(np.float32)
    return weights.astype(np.promote_types(weights.dtype, np.float32), copy=False)


def narrowed(values: Array, dtype: np.dtype[Any]) -> Array:
    """Rounds to nearest, with ties to even."""
    if dtype != np.uint16:
        return values.astype(dtype, copy=False)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def differing(first: Array, second: Array) -> Array:
    """By their bits, so that a NaN equals itself."""
    bits = f"u{first.itemsize}"
    return np.asarray(first.view(bits) != second.view(bits))


def digest(weights: Array) -> int:
    """Never 0, and small enough to be exact in sums of float64."""
    return 1 + int.from_bytes(hashlib.sha256(weights.data).digest()[:6], "little")


class Change(NamedTuple):
    pulled: Array
    """What the rank last got from the servers."""
    made: Array
    """What it has made of that."""

    def applied_to(self, current: Array, is_contested: bool) -> Array:
        """The servers' weights with the change in them, widened.

        is_contested: another rank has made a change that this one hadn't seen. To add both would
        overshoot, as when each clamps or halves the weights.
        """
        pulled, made, now = widened(self.pulled), widened(self.made), widened(current)
        if is_contested:
            shift = made - pulled
            moved = np.clip(made, now + np.minimum(shift, 0), now + np.maximum(shift, 0))
        else:
            moved = made + (now - pulled)
        # A pruned weight must not inherit the steps that others took before they pruned it.
        moved = np.where(made == 0, made, moved)
        return np.where(differing(self.pulled, self.made), moved, now)
