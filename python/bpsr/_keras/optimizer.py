"""Makes a Keras optimizer average its gradients before it does anything else with them.

Importing this changes two things in Keras, and only for such optimizers: see the end.
"""

import dataclasses
import functools
import json
import pathlib
import zipfile
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from .._compression import Choice
from .._frameworks import momentum, weights
from .._frameworks.basics import is_asynchronous
from .._native import Rule
from .._tensorflow.asynchronous import pull_weights, snapshot, trade_weights
from .._tensorflow.compression import Compression
from .._tensorflow.gradients import Recipe
from .._tensorflow.strategy import MirroredStrategy

_LossScale = keras.optimizers.LossScaleOptimizer
_Multi = getattr(keras.optimizers, "MultiOptimizer", ())
_CHOICE_FILE = "bpsr-compression.json"


@dataclasses.dataclass
class _State:
    """An optimizer shares it with those inside it, so that only the outermost exchanges."""

    recipe: Recipe
    is_applying: bool = False
    taken_momentum: float = 0.0
    traded: dict[int, Any] = dataclasses.field(default_factory=dict)


def innermost(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if isinstance(optimizer, _LossScale) else optimizer


def _parts(optimizer: Any) -> list[Any]:
    """It, and the optimizers inside it."""
    if isinstance(optimizer, _LossScale):
        return [optimizer, *_parts(optimizer.inner_optimizer)]
    return [optimizer, *(optimizer.optimizers if isinstance(optimizer, _Multi) else ())]


def _state_in(optimizer: Any) -> _State | None:
    return next((each._bpsr for each in _parts(optimizer) if hasattr(each, "_bpsr")), None)


def is_distributed(optimizer: Any) -> bool:
    return _state_in(optimizer) is not None


def saved_choice(filepath: Any) -> Choice:
    """The compression that a .keras file, or such a folder, was saved with."""
    top = pathlib.Path(filepath)
    place = f"assets/optimizer/{_CHOICE_FILE}"
    if zipfile.is_zipfile(top):
        with zipfile.ZipFile(top) as archive:
            text = archive.read(place) if place in archive.namelist() else b"{}"
    else:
        text = (top / place).read_bytes() if (top / place).is_file() else b"{}"
    saved = json.loads(text)
    return Choice(saved.get("text"), bool(saved.get("takes_momentum", saved.get("move_momentum"))))


def _under_our_strategy() -> bool:
    return isinstance(tf.distribute.get_strategy(), MirroredStrategy)


class _Distributed:
    """Comes before the optimizer's own class."""

    _bpsr: _State
    _bpsr_base: type
    _bpsr_recipe: ClassVar[Recipe]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """For from_config, whose result averages as the original does."""
        super().__init__(*arguments, **options)
        distribute(self, self._bpsr_recipe)

    def apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        own_apply = super().apply  # type: ignore[misc]
        return self._bpsr_apply(own_apply, grads, trainable_variables)

    def pull_weights(self) -> None:
        """In asynchronous training, takes the servers' weights without a step."""
        pull_weights(self._bpsr.traded.values())

    def save_assets(self, dir_path: str) -> None:
        """Not in the configuration, where Keras without bpsr would refuse it."""
        if hasattr(super(), "save_assets"):
            super().save_assets(dir_path)  # type: ignore[misc]
        if (choice := self._bpsr.recipe.choice) != Choice():
            pathlib.Path(dir_path, _CHOICE_FILE).write_text(json.dumps(dataclasses.asdict(choice)))

    def _bpsr_apply(
        self: Any, own_apply: Callable[..., Any], grads: Sequence[Any], trainable_variables: Any
    ) -> Any:
        state = self._bpsr
        given = self._trainable_variables if trainable_variables is None else trainable_variables
        variables, grads = list(given), list(grads)
        if state.is_applying or not grads or len(grads) != len(variables):
            return own_apply(grads, variables or None)
        state.is_applying = True
        try:
            if not is_asynchronous():
                return own_apply(self._bpsr_exchange(grads, variables), variables)
            weights.refuse_compression(state.recipe.choice)
            state.traded.update((id(each), each) for each in variables)
            before = snapshot(variables)
            result = own_apply(grads, variables)
            trade_weights(variables, before)
            return result
        finally:
            state.is_applying = False

    def _bpsr_exchange(self: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        state, inner = self._bpsr, innermost(self)
        of_sgd = inner.momentum if isinstance(inner, keras.optimizers.SGD) else None
        state.taken_momentum = momentum.taken(state.recipe.choice, of_sgd)
        recipe: Recipe = state.recipe
        if _under_our_strategy():  # Keras has divided the loss by the number of ranks.
            recipe = dataclasses.replace(recipe, rule=Rule.SUM)
        rate = inner.learning_rate if state.taken_momentum else 0.0
        return recipe.exchange(grads, variables, state.taken_momentum, rate, self.scale_loss(1.0))

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        if _under_our_strategy():
            return grads_and_vars
        return super()._all_reduce_sum_gradients(grads_and_vars)  # type: ignore[misc]

    def update_step(self: Any, *arguments: Any, **options: Any) -> Any:
        own_step = super().update_step  # type: ignore[misc]
        if not self._bpsr.taken_momentum:
            return own_step(*arguments, **options)
        # Only for now, so that its configuration and its variables are saved as they would be.
        kept, self.momentum = self.momentum, 0.0
        try:
            return own_step(*arguments, **options)
        finally:
            self.momentum = kept


def _distributed_class(base: type, recipe: Recipe) -> type:
    """With base's name and module, so that a saved model loads where there is no bpsr."""
    members = {"__module__": base.__module__, "_bpsr_base": base, "_bpsr_recipe": recipe}
    return type(base.__name__, (_Distributed, base), members)


def distribute(optimizer: Any, recipe: Recipe) -> Any:
    """Changes optimizer in place, keeping its state. The last recipe given counts."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(
            f"the optimizer is a {type(optimizer).__name__}; pass an instance of "
            "keras.optimizers.Optimizer, or to byteps.tensorflow of tf.compat.v1.train.Optimizer"
        )
    state = _state_in(optimizer) or _State(recipe)
    state.recipe = recipe
    for each in _parts(optimizer):
        plain: type = each._bpsr_base if isinstance(each, _Distributed) else type(each)
        object.__setattr__(each, "__class__", _distributed_class(plain, recipe))
        each._bpsr = state
    return optimizer


_apply_scaled = _LossScale.apply
_resolve_jit_compile = keras.Model._resolve_auto_jit_compile


@functools.wraps(_apply_scaled)
def _apply_distributed(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
    """It skips a step whose gradients have overflowed, so it must see the averaged ones, or one
    rank would skip alone. Model.compile adds one by itself, under mixed_float16."""
    own_apply, state = functools.partial(_apply_scaled, self), _state_in(self)
    if isinstance(self, _Distributed) or (state is None and not _under_our_strategy()):
        return own_apply(grads, trainable_variables)
    distribute(self, state.recipe if state else Recipe(Rule.SUM, Compression.none, False, Choice()))
    return self._bpsr_apply(own_apply, grads, trainable_variables)


def _resolve_distributed_jit_compile(self: Any) -> bool:
    """jit_compile="auto" means XLA wherever there is a GPU."""
    return not is_distributed(getattr(self, "optimizer", None)) and bool(_resolve_jit_compile(self))


_LossScale.apply = _apply_distributed
keras.Model._resolve_auto_jit_compile = _resolve_distributed_jit_compile
