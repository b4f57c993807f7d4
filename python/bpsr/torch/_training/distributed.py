"""Turns an optimizer into one that steps on the gradients of all ranks."""

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..._compression_state import GradientState
from .. import _momentum
from . import collectives, copies
from .exchange import Recipe
from .process_sets import ProcessSet, global_process_set
from .reducer import Reducer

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

    def _state_of(self, parameter: torch.Tensor) -> GradientState:
        """For its state_dict."""
        return self._reducer.state_of(parameter)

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
        if isinstance(self, torch.optim.LBFGS) and not self._reducer.is_outside:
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
        return object.__new__, (self._plain_class,), self.__getstate__() | {copies.MARK: True}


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


@functools.cache
def _average_before_unscaling() -> None:
    """After too few passes, each rank would judge an overflow by its own gradients, and residuals
    would be added to gradients of another scale."""
    plain = GradScaler._unscale_grads_

    @functools.wraps(plain)
    def unscale(self: GradScaler, optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        if isinstance(optimizer, Distributed):
            optimizer._prepare_gradients()
        return plain(self, optimizer, *arguments, **options)

    GradScaler._unscale_grads_ = unscale  # type: ignore[method-assign]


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
    if isinstance(optimizer, torch.optim.SparseAdam):
        recipe = dataclasses.replace(recipe, keeps_sparse=True)
    plain: type = type(optimizer)
    if isinstance(optimizer, Distributed):
        plain = optimizer._plain_class
    # A scheduler may have pinned the plain class's step here.
    vars(optimizer).pop("step", None)
    vars(optimizer).pop(copies.MARK, None)
    optimizer.__class__ = _combined(cast(type, role), plain)
    converted = cast(D, optimizer)
    vars(converted).update(attributes, _names=names, _reducer=Reducer(recipe, process_set))
    converted.backward_passes_per_step = passes
    converted._track()
    _momentum.adopt(converted)
    _average_before_unscaling()
    return converted
