"""A gradient tape whose gradients are averaged across the ranks."""

from typing import Any

import tensorflow as tf

from .._frameworks.arguments import check_devices
from .._frameworks.casts import Compressor
from .._frameworks.compression_params import Params, choose
from .._frameworks.momentum import stated
from .._frameworks.reduce_ops import Average, ReduceOp, rule_of
from .compression import Compression
from .gradients import Recipe


class DistributedGradientTape:
    """Wraps a tape before or after it has recorded. All but gradient() is the tape's own, so
    jacobian() and batch_jacobian() give this rank's.

    momentum is Nesterov's, applied before compression in the optimizer's place. learning_rate is
    this step's, for error feedback to follow.
    """

    __module__ = "byteps.tensorflow"

    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compressor = Compression.none,
        sparse_as_dense: bool = False,
        op: ReduceOp = Average,
        *,
        compression_params: Params = None,
        momentum: float | None = None,
        learning_rate: Any = 0.0,
        loss_scale: Any = 0.0,
    ) -> None:
        check_devices(device_dense=device_dense, device_sparse=device_sparse)
        self._tape = gradtape
        self._recipe = Recipe(rule_of(op), compression, sparse_as_dense, choose(compression_params))
        self._momentum = stated(momentum)
        self._factors = (learning_rate, loss_scale)

    def __getattr__(self, name: str) -> Any:
        if name == "_tape":  # While it is being copied.
            raise AttributeError(name)
        return getattr(self._tape, name)

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *failure: object) -> None:
        self._tape.__exit__(*failure)

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, *more: Any, **options: Any
    ) -> Any:
        local = self._tape.gradient(target, sources, output_gradients, *more, **options)
        combined = self._recipe.exchange(
            tf.nest.flatten(local), tf.nest.flatten(sources), self._momentum, *self._factors
        )
        return tf.nest.pack_sequence_as(local, combined)
