"""Narrower types for tensors on their way."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .._frameworks.casts import Cast, Compressor, Unchanged


def _cast_to(dtype: Any) -> Compressor:
    return Cast(dtype, lambda own: bool(own.is_floating), tf.cast)


class Compression:
    """fp16 and bf16 cast floating-point tensors, and leave others alone."""

    __module__ = "byteps.tensorflow.compression"

    none: Compressor = Unchanged()
    fp16: Compressor = _cast_to(tf.float16)
    bf16: Compressor = _cast_to(tf.bfloat16)


def compressed(
    compression: Compressor, tensors: Sequence[Any], combine: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """combine's results for the compressed tensors, decompressed."""
    pairs = [(None, None) if each is None else compression.compress(each) for each in tensors]
    results = combine([narrow for narrow, _ in pairs])
    return [
        None if result is None else compression.decompress(result, context)
        for result, (_, context) in zip(results, pairs, strict=True)
    ]
