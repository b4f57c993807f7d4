"""DistributedOptimizer."""

import warnings
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from ..._call import choose_staleness
from ..._compression import Choice
from ..._frameworks.compression_params import Params, choose
from ..._frameworks.reduce_ops import Average, ReduceOp, rule_of
from ..._frameworks.weights import refuse_compression
from ..._native import Error, Rule
from .asynchronous import Asynchronous, is_job_asynchronous
from .compression import Compression, Compressor
from .distributed import Distributed, NamedParameters, convert
from .exchange import Recipe
from .process_sets import ProcessSet, global_process_set
from .shared_weights import SharedWeights


def _check_groups(num_groups: int, groups: object) -> None:
    """They only tune Horovod's fusion, and the job batches small tensors by itself."""
    for value in (num_groups, groups):
        is_count = isinstance(value, int) and value >= 0
        is_lists = isinstance(value, list | tuple) and all(
            isinstance(group, list | tuple) and all(isinstance(p, torch.Tensor) for p in group)
            for group in value
        )
        if not (value is None or is_count or is_lists):
            raise ValueError("groups must be a count from 0, or a list of lists of parameters")


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[torch.Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    compression_params: Params = None,
    scaler: torch.amp.GradScaler | None = None,
    asynchronous: bool | None = None,
    staleness: int | None = None,
) -> Distributed:
    """Makes the optimizer use gradients averaged over the ranks, and returns it.

    Gradients travel while backward runs, and every backward_passes_per_step-th backward returns
    with them averaged. step averages whatever is left. Compression follows the scale of scaler.

    If asynchronous, which by default is BYTEPS_ENABLE_ASYNC, nothing is averaged: the servers hold
    the weights, and each rank adds its steps to them, up to staleness ahead of the slowest rank.
    """
    rule = rule_of(op)
    if rule not in (Rule.AVG, Rule.SUM):
        raise ValueError(f"gradients can't be combined by {op.name}; give op=Average or op=Sum")
    if not gradient_predivide_factor > 0 or (gradient_predivide_factor != 1 and rule != Rule.AVG):
        raise ValueError("gradient_predivide_factor must be above 0, and needs op=Average")
    _check_groups(num_groups, groups)
    choice = choose(compression_params)
    if is_job_asynchronous() if asynchronous is None else asynchronous:
        refuse_compression(choice, "give asynchronous=False")
        try:
            weights = SharedWeights(choose_staleness(staleness))
        except Error as error:
            raise ValueError(str(error)) from None
        converted = convert(
            optimizer,
            Asynchronous,
            named_parameters,
            Recipe(choice=Choice("none")),
            backward_passes_per_step,
            process_set,
            _weights=weights,
        )
        converted._reducer.is_paused = True
        return converted
    if staleness is not None:
        warnings.warn(
            "staleness has no effect on synchronous training; give asynchronous=True, or set "
            "BYTEPS_ENABLE_ASYNC=1",
            stacklevel=2,
        )
    recipe = Recipe(compression, rule, gradient_predivide_factor, sparse_as_dense, choice, scaler)
    return convert(
        optimizer, Distributed, named_parameters, recipe, backward_passes_per_step, process_set
    )
