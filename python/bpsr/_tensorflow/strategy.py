# mypy: allow-subclassing-any
"""A tf.distribute strategy in which each rank is one replica.

It builds on the Extended class of TensorFlow's MirroredStrategy, which is not a public interface.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import (
    cross_device_ops,
    distribute_utils,
    input_util,
    mirrored_strategy,
)

from .._blocks import all_gather
from .._frameworks.basics import rank, size
from .._frameworks.reduce_ops import Average, Sum
from . import host
from .collectives import broadcast, grouped_push_pull, is_seed


def _own(value: Any) -> Any:
    return value.values[0] if isinstance(value, tf.distribute.DistributedValues) else value


class _Extended(mirrored_strategy.MirroredExtended):
    @property
    def _num_replicas_in_sync(self) -> int:
        return size()

    def _get_replica_id_in_sync_group(self, replica_id: int) -> int:
        return rank()

    def _get_local_replica_id(self, replica_id_in_sync_group: object) -> int:
        return 0

    def _use_merge_call(self) -> bool:
        """Without it, reductions under XLA would stay on this rank, silently."""
        return True

    def _create_variable(self, next_creator: Any, **options: Any) -> Any:
        # Reading one would be a collective call, and rank 0 saves its checkpoints alone.
        if options.get("synchronization") == tf.VariableSynchronization.ON_READ:
            options.pop("colocate_with", None)
            with tf.device(self._devices[0]):
                return next_creator(**options)
        return super()._create_variable(next_creator, **options)

    def _get_variable_creator_initial_value(
        self, replica_id: int, device: str, primary_var: object, **options: Any
    ) -> Any:
        given = options["initial_value"]
        if is_seed(options.get("name")):
            return given

        def initial_value() -> Any:
            value = given() if callable(given) else given
            return broadcast(tf.convert_to_tensor(value, options.get("dtype")), 0)

        return initial_value

    def _experimental_distribute_dataset(self, dataset: Any, options: Any) -> Any:
        """Keras's data is this rank's own, as in BytePS, so it is neither sharded nor split."""
        return self._distribute_datasets_from_function(lambda _: dataset, options)

    def _distribute_datasets_from_function(self, dataset_fn: Any, options: Any) -> Any:
        return input_util.get_distributed_datasets_from_function(
            dataset_fn,
            self._input_workers_with_options(options),
            [tf.distribute.InputContext(size(), rank(), size())],
            self._container_strategy(),
            options,
        )

    def _experimental_distribute_values_from_function(self, value_fn: Any) -> Any:
        value = value_fn(tf.distribute.experimental.ValueContext(rank(), size()))
        return distribute_utils.regroup([value], always_wrap=True)

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: object) -> Any:
        pairs = [(each, destinations) for each in tf.nest.flatten(value)]
        return tf.nest.pack_sequence_as(value, self._batch_reduce_to(reduce_op, pairs, options))

    def _batch_reduce_to(
        self, reduce_op: Any, pairs: Sequence[tuple[Any, Any]], options: object
    ) -> list[Any]:
        op = Sum if reduce_op == tf.distribute.ReduceOp.SUM else Average
        results = grouped_push_pull([_own(value) for value, _ in pairs], op=op)
        return [
            cross_device_ops.simple_broadcast(result, destinations, always_mirrored=True)
            for result, (_, destinations) in zip(results, pairs, strict=True)
        ]

    def _gather_to_implementation(
        self, value: Any, destinations: Any, axis: int, options: object
    ) -> Any:
        def work(tensor: Any) -> list[Any]:
            return [np.moveaxis(all_gather(np.moveaxis(np.asarray(tensor), axis, 0)), 0, axis)]

        own = tf.convert_to_tensor(_own(value))
        (gathered,) = host.run(work, [own], [own.dtype])
        if own.shape.rank is not None:
            gathered.set_shape(own.shape[:axis] + [None] + own.shape[axis + 1 :])
        return cross_device_ops.simple_broadcast(gathered, destinations)


class MirroredStrategy(tf.distribute.Strategy):
    """devices names this rank's one device; by default its first GPU, or else the CPU."""

    __module__ = "byteps.tensorflow.distribute"

    _collective_key_base = 0

    def __init__(self, devices: Sequence[str] | None = None, cross_device_ops: Any = None) -> None:
        if devices is None:
            devices = ["/GPU:0" if tf.config.list_logical_devices("GPU") else "/CPU:0"]
        if len(devices) != 1:
            raise ValueError(f"devices is {devices!r}; name one, and start a rank for each")
        size()  # Says so now, if init() has not been called.
        super().__init__(_Extended(self, devices))

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        """Only for Keras. TensorFlow's scripts mean one dataset of global batches by it, and
        BytePS's mean each rank's own, so either reading would train some of them wrongly."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if size() > 1 and caller.partition(".")[0] not in ("keras", "tf_keras"):
            raise NotImplementedError(
                "this strategy can't split a dataset among the ranks; call "
                "distribute_datasets_from_function, with a function that gives this rank's shard "
                "in this rank's batches"
            )
        return super().experimental_distribute_dataset(dataset, options)
