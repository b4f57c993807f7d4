"""Narrower types for tensors on their way."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .._frameworks.casts import Cast, Compressor, Unchanged
from .._native import Rule
from .exchange import Operation, combine


def _cast_to(dtype: Any) -> Compressor:
    return Cast(dtype, lambda own: bool(own.is_floating), tf.cast)


class Compression:
    """fp16 and bf16 cast floating-point tensors, and leave others alone."""

    __module__ = "byteps.tensorflow.compression"

    none: Compressor = Unchanged()
    fp16: Compressor = _cast_to(tf.float16)
    bf16: Compressor = _cast_to(tf.bfloat16)


def combine_compressed(
    compression: Compressor,
    tensors: Sequence[Any],
    operation: Operation,
    is_coded: bool = False,
    **factors: Any,
) -> list[Any]:
    """As combine. is_coded: a compressor comes after, whose state can't follow a changing scale."""
    if compression is Compression.fp16 and operation.rule is not Rule.PROD and not is_coded:
        return combine(tensors, dataclasses.replace(operation, is_halved=True), **factors)
    pairs = [(None, None) if each is None else compression.compress(each) for each in tensors]
    results = combine([narrow for narrow, _ in pairs], operation, **factors)
    return [
        None if result is None else compression.decompress(result, context)
        for result, (_, context) in zip(results, pairs, strict=True)
    ]
