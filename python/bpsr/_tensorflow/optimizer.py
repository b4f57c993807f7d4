"""DistributedOptimizer, for either kind of optimizer."""

import contextlib
from typing import Any

import tensorflow as tf

from .._frameworks.arguments import check_devices, check_flags, check_texts
from .._frameworks.casts import Compressor
from .._frameworks.compression_params import Params, choose
from .._frameworks.reduce_ops import Average, ReduceOp, rule_of
from .._frameworks.tf_keras import refuse_keras_2
from . import sessions
from .compression import Compression
from .gradients import Recipe, check_one_pass

# For its patches, since a script may load its model and never wrap an optimizer. Plain TensorFlow
# must work whatever back end Keras is set to.
with contextlib.suppress(ImportError):
    from .._keras import optimizer as _patches  # noqa: F401


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: ReduceOp = Average,
    *,
    compression_params: Params = None,
) -> Any:
    """Wraps an optimizer of tf.compat.v1, or changes one of Keras in place."""
    check_texts(name=name)
    check_flags(use_locking=use_locking)
    check_devices(device_dense=device_dense, device_sparse=device_sparse)
    check_one_pass(backward_passes_per_step)
    if op is ReduceOp.Adasum:
        raise ValueError("bpsr has no Adasum; use op=Average")
    recipe = Recipe(rule_of(op), compression, sparse_as_dense, choose(compression_params))
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return sessions.Optimizer(optimizer, name, use_locking, recipe)
    refuse_keras_2(optimizer, "optimizer")
    from .._keras.optimizer import distribute

    return distribute(optimizer, recipe)
