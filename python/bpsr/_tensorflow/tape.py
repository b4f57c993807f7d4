"""A gradient tape whose gradients are averaged across the ranks."""

from typing import Any

import tensorflow as tf

from .._frameworks.arguments import check_devices
from .._frameworks.casts import Compressor
from .._frameworks.compression_params import Params, choose
from .._frameworks.momentum import stated
from .._frameworks.reduce_ops import Average, ReduceOp, rule_of
from . import loss_scales, states
from .compression import Compression
from .gradients import Recipe, is_trained


class DistributedGradientTape:
    """Wraps a tape before or after it has recorded. All but gradient() is the tape's own, so
    jacobian() and batch_jacobian() give this rank's.

    momentum is Nesterov's, applied before compression in the optimizer's place. learning_rate is
    this step's, for error feedback to follow, and so is loss_scale, which is by default that of
    the variables' LossScaleOptimizer.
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
        loss_scale: Any = None,
    ) -> None:
        check_devices(device_dense=device_dense, device_sparse=device_sparse)
        self._tape = gradtape
        self._recipe = Recipe(rule_of(op), compression, sparse_as_dense, choose(compression_params))
        self._momentum = stated(momentum)
        self._learning_rate, self._loss_scale = learning_rate, loss_scale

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
        sources, scale = tf.nest.flatten(sources), self._loss_scale
        if scale is None:
            scale = loss_scales.of(list(filter(is_trained, sources)))
        combined = self._recipe.exchange(
            tf.nest.flatten(local),
            sources,
            lambda variable: states.of_variable(variable).for_call(0),
            self._momentum,
            self._learning_rate,
            0.0 if scale is None else scale,
            skips_overflows=scale is not None,
        )
        return tf.nest.pack_sequence_as(local, combined)
