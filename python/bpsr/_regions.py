"""Where arrays' and tensors' elements lie. Host and CUDA memory are one address space."""

import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

# The exact answer can take exponential time. Slices and transposes need a few steps.
_MOST_WORK = 100_000


class Region:
    """strides are in bytes. Without a shape, it is a run of width bytes."""

    __slots__ = ("_address", "_shape", "_strides", "_width", "end", "start")

    def __init__(
        self, address: int, width: int, shape: Sequence[int] = (), strides: Sequence[int] = ()
    ) -> None:
        self._address, self._width, self._shape, self._strides = address, width, shape, strides
        self.start, self.end = address, address + width
        for size, stride in zip(shape, strides, strict=True):
            self.start += min(stride, 0) * (size - 1)
            self.end += max(stride, 0) * (size - 1)
        if not width or 0 in shape:
            self.start = self.end = 0

    def _outline(self) -> Any:
        """An array that must never be read."""
        interface = {
            "version": 3,
            "data": (self._address, True),
            "typestr": f"|V{self._width}",
            "shape": tuple(self._shape),
            "strides": tuple(self._strides),
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    def overlaps(self, other: "Region") -> bool:
        """Two columns of a matrix don't. True where it is too hard to tell."""
        if self.start >= other.end or other.start >= self.end:
            return False
        if not self._shape and not other._shape:
            return True
        try:
            return np.shares_memory(self._outline(), other._outline(), _MOST_WORK)  # type: ignore[arg-type]
        except RuntimeError:
            return True

    def overlaps_itself(self) -> bool:
        """As an expanded tensor does, or a sliding window."""
        if not self._shape or self.start == self.end:
            return False
        steps = sorted(
            (abs(s), n) for s, n in zip(self._strides, self._shape, strict=True) if n > 1
        )
        reach, is_nested = self._width, True
        for stride, size in steps:
            is_nested &= stride >= reach
            reach += stride * (size - 1)
        if is_nested or math.prod(self._shape) * self._width > reach:
            return not is_nested
        offsets = sum(np.ix_(*(np.arange(size) * stride for stride, size in steps)))
        return bool((np.diff(np.sort(offsets, axis=None)) < self._width).any())
