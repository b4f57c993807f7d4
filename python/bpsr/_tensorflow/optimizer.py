"""DistributedOptimizer, for either kind of optimizer."""

from typing import Any

import tensorflow as tf

from .._frameworks.arguments import check_devices, check_flags, check_texts
from .._frameworks.casts import Compressor
from .._frameworks.compression_params import Params, choose
from .._frameworks.reduce_ops import Average, ReduceOp, rule_of
from . import sessions
from .compression import Compression
from .gradients import Recipe, check_one_pass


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
    # Not above, since plain TensorFlow must work whatever back end Keras is set to.
    from .._keras.optimizer import distribute

    return distribute(optimizer, recipe)
