"""DistributedOptimizer."""

import collections
import contextlib
import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

from ... import _current
from ..._call import choose_staleness
from ..._compression import Choice, Params, choose
from ..._native import Error, Rule
from ..._reduce_ops import Average, ReduceOp, rule_of
from .. import _momentum
from . import collectives
from .compression import Compression, Compressor
from .exchange import Recipe
from .process_sets import ProcessSet, current_job, global_process_set
from .reducer import Reducer
from .shared_weights import SharedWeights

NamedParameters = Iterable[tuple[str, torch.Tensor]]


class Distributed(Optimizer):
    """What an optimizer gains. It goes before the optimizer's own class among the bases."""

    _plain_class: type[Optimizer]
    _reducer: Reducer
    _names: dict[int, str]
    _is_skipping = False

    def __init_subclass__(cls) -> None:
        # Otherwise torch wraps step to run its hooks, which the plain class's step does, and a
        # scheduler wraps it to set _opt_called, which ours do.
        vars(cls.step).update(hooked=True, _wrapped_by_lr_sched=True)

    def _parameters_to_average(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _track(self) -> None:
        self._reducer.track(self._parameters_to_average(), self._names)

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_exchange

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self._reducer.passes_per_exchange = _checked_passes(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._track()
        _momentum.adopt(self, self._reducer.recipe.choice)

    def synchronize(self) -> None:
        """Averages the gradients, unless backward has. Calling it again costs nothing."""
        self._track()
        self._reducer.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this, step uses the gradients as they are."""
        before, self._is_skipping = self._is_skipping, True
        try:
            yield
        finally:
            self._is_skipping = before

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        self._track()
        self._reducer.clear()
        super().zero_grad(*arguments, **options)

    def _prepare_gradients(self) -> None:
        if not self._is_skipping:
            self.synchronize()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._prepare_gradients()
        if isinstance(self, torch.optim.LBFGS):
            # It decides by the loss how often to evaluate, and the ranks must decide alike.
            group, rule = self._reducer.process_set.group(), self._reducer.recipe.rule
            return collectives.push_pull(group, torch.as_tensor(loss), rule, "Loss").wait()
        return loss

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        self._opt_called = True
        plain: Any = super()
        if closure is None:
            self._prepare_gradients()
            loss = plain.step(**options)
        else:
            loss = plain.step(functools.partial(self._evaluate, closure), **options)
        self._reducer.count_step()
        return loss

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is a plain optimizer, since it may be loaded where there is no job."""
        return object.__new__, (self._plain_class,), self.__getstate__()


class Asynchronous(Distributed):
    """Steps on this rank's own gradients, and trades that step for the servers' weights.

    Its reducer is paused for good: it names the parameters, and keeps earlier ones off them.
    """

    _weights: SharedWeights

    def synchronize(self) -> None:
        """Does nothing, since gradients are not averaged."""

    def _share(self, again: bool = False) -> None:
        self._track()
        self._weights.share(self._reducer.process_set.group(), self._reducer.parameters(), again)

    def share_weights(self) -> None:
        """The servers and all ranks take rank 0's weights. Every rank calls it."""
        self._share(again=True)

    def pull_weights(self) -> None:
        """Takes the servers' weights without a step, though it counts as one for staleness."""
        self._share()
        with self._weights.updating():
            pass

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        self._opt_called = True
        # Not before, since scripts load checkpoints after wrapping the optimizer.
        self._share()
        arguments = () if closure is None else (closure,)
        with self._weights.updating():
            loss = self._plain_class.step(self, *arguments, **options)
        self._reducer.count_step()
        return loss


def is_job_asynchronous() -> bool:
    """An optimizer may be wrapped before init, unless it takes the job to read the variable."""
    if _current.peek() is None and os.environ.get("BYTEPS_ENABLE_ASYNC", "0") in ("", "0"):
        return False
    return current_job().info().asynchronous


D = TypeVar("D", bound=Distributed)


def _checked_passes(passes: int) -> int:
    if operator.index(passes) < 1:
        raise ValueError(f"backward_passes_per_step is {passes}; give 1 or more")
    return passes


def _names_by_id(named_parameters: NamedParameters | None) -> dict[int, str]:
    pairs = [] if named_parameters is None else list(named_parameters)
    for pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], torch.Tensor)):
            raise ValueError(
                "named_parameters must hold (name, parameter) tuples; give model.named_parameters()"
            )
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [str(name) for name, count in counts.items() if count > 1]:
        raise ValueError(
            f"named_parameters repeats {', '.join(repeated)}; give each model's names a prefix, "
            "or leave named_parameters out"
        )
    return {id(parameter): name for name, parameter in pairs}


@functools.cache
def _combined(role: type, plain: type) -> type:
    return type(plain.__name__, (role, plain), {"_plain_class": plain})


def convert(
    optimizer: Optimizer,
    role: type[D],
    named_parameters: NamedParameters | None,
    recipe: Recipe,
    passes: int,
    process_set: ProcessSet = global_process_set,
    **attributes: Any,
) -> D:
    """Changes the optimizer's class in place, so that it keeps its state, hooks and schedulers."""
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"a {type(optimizer).__name__} was given; give a torch.optim.Optimizer")
    names, passes = _names_by_id(named_parameters), _checked_passes(passes)
    plain: type = type(optimizer)
    if isinstance(optimizer, Distributed):
        plain = optimizer._plain_class
    # A scheduler may have pinned the plain class's step here.
    vars(optimizer).pop("step", None)
    optimizer.__class__ = _combined(cast(type, role), plain)
    converted = cast(D, optimizer)
    vars(converted).update(attributes, _names=names, _reducer=Reducer(recipe, process_set))
    converted.backward_passes_per_step = passes
    converted._track()
    _momentum.adopt(converted, recipe.choice)
    return converted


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
        if choice.text is not None and choice.compresses:
            raise ValueError(
                "asynchronous training sends no gradients to compress; drop compression_params, "
                "or give asynchronous=False"
            )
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
