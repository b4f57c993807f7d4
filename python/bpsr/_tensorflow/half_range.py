"""Compression.fp16 without float16's narrow range, on eager tensors.

The ranks first agree on a power of two for each tensor that brings their largest value near the top
of the range. That changes no bits of the values that a plain cast would have kept whole.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from .._frameworks import lists
from .._frameworks.basics import size
from .._native import Rule

_TOP_EXPONENT = 15
# A scale must itself fit the type that it is applied in.
_MOST_SHIFT = {tf.float32: 126, tf.float64: 1022}


def applies(dtype: Any) -> bool:
    return dtype in (tf.bfloat16, tf.float32, tf.float64)


def _wide(dtype: Any) -> Any:
    return tf.float64 if dtype == tf.float64 else tf.float32


def _peak(values: Any, is_sparse: bool) -> float:
    """Of what is finite. Sparse rows may all have one index, and so add up."""
    sizes = tf.abs(tf.cast(values, _wide(values.dtype)))
    if not math.isfinite(peak := float(tf.reduce_max(sizes))):
        peak = float(tf.reduce_max(tf.where(tf.math.is_finite(sizes), sizes, 0)))
    return max(peak, 0.0) * (len(values) if is_sparse else 1)


def agree_on_scales(
    name: str | None, rule: Rule, tensors: Mapping[int, tuple[Any, bool]]
) -> dict[int, float]:
    """Each tensor comes with whether it is the values of sparse rows."""
    own = np.array([_peak(*each) for each in tensors.values()], np.float64)
    label = f"{name or 'unnamed'} [float16]"
    entry = lists.Entry(label, f"{len(own)} tensors to cast to float16", lambda: (own, None))
    (peaks,) = lists.push_pull(name, [entry], Rule.MAX).results
    top = _TOP_EXPONENT - ((size() - 1).bit_length() if rule is Rule.SUM else 0)
    scales = {}
    for (place, (values, _)), peak in zip(tensors.items(), peaks, strict=True):
        most = _MOST_SHIFT[_wide(values.dtype)]
        scales[place] = 2.0 ** max(-most, min(top - math.frexp(peak)[1], most))
    return scales


def narrowed(values: Any, scale: float) -> Any:
    return tf.cast(tf.cast(values, _wide(values.dtype)) * scale, tf.float16)


def widened(values: Any, scale: float, dtype: Any) -> Any:
    return tf.cast(tf.cast(values, _wide(dtype)) / scale, dtype)
