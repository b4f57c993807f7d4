"""The functions of byteps.keras."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from .._frameworks.arguments import check_devices, check_texts
from .._frameworks.casts import Compressor
from .._frameworks.compression_params import Params, choose
from .._native import Rule
from .._tensorflow import collectives
from .._tensorflow.compression import Compression
from .._tensorflow.gradients import Recipe, check_one_pass
from .optimizer import distribute, saved_recipe


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    *,
    backward_passes_per_step: int = 1,
    compression_params: Params = None,
) -> Any:
    """The same optimizer, which from now on averages gradients before it applies them."""
    check_texts(name=name)
    check_devices(device_dense=device_dense, device_sparse=device_sparse)
    check_one_pass(backward_passes_per_step)
    recipe = Recipe(Rule.AVG, compression, sparse_as_dense, choose(compression_params))
    return distribute(optimizer, recipe)


def push_pull(value: Any, name: str | None = None, average: bool = True) -> Any:
    """The mean or the sum of the ranks' values, as a tensor."""
    return collectives.push_pull(value, average=average, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """root_rank's value, as a tensor."""
    return collectives.broadcast(value, root_rank, name=name)


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Compressor | None = None,
    *,
    compression_params: Params = None,
) -> Any:
    """A saved model, whose optimizer keeps its state and is made a DistributedOptimizer.

    It exchanges gradients as it did when it was saved, but for the compression that is given.
    """
    objects = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.saving.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        recipe = saved_recipe(model.optimizer)
        if compression is not None:
            recipe = dataclasses.replace(recipe, compression=compression)
        if compression_params is not None:
            recipe = dataclasses.replace(recipe, choice=choose(compression_params))
        distribute(model.optimizer, recipe)
        model.jit_compile = False
    return model
