"""Makes a Keras optimizer average its gradients before it does anything else with them.

Importing this patches Keras, for such optimizers and the models saved with them: see the end.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from .. import _current
from .._compression import Choice
from .._frameworks import momentum, weights
from .._frameworks.basics import is_asynchronous
from .._frameworks.states import State
from .._frameworks.tf_keras import refuse_keras_2
from .._native import Rule
from .._tensorflow import loss_scales
from .._tensorflow.asynchronous import pull_weights, snapshot, trade_weights
from .._tensorflow.gradients import Recipe
from .._tensorflow.states import CHILD, CheckpointsStates
from .._tensorflow.strategy import MirroredStrategy
from . import saving

_LossScale = keras.optimizers.LossScaleOptimizer
_Multi = getattr(keras.optimizers, "MultiOptimizer", ())


@dataclasses.dataclass
class _State:
    """An optimizer shares it with those inside it, so that only the outermost exchanges."""

    recipe: Recipe
    needs_job: bool = True
    """One that Keras has loaded steps by itself in a program that is in no job."""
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


def recipe_of(optimizer: Any) -> Recipe | None:
    """None if it steps by itself."""
    state = _state_in(optimizer)
    return state.recipe if state and (state.needs_job or _current.peek() is not None) else None


def saved_recipe(optimizer: Any) -> Recipe:
    """For one that Keras has just loaded, which may be before init()."""
    state = _state_in(optimizer)
    return state.recipe if state else Recipe()


def _under_our_strategy() -> bool:
    return isinstance(tf.distribute.get_strategy(), MirroredStrategy)


class _Distributed(CheckpointsStates):
    """Comes before the optimizer's own class."""

    _bpsr: _State
    _bpsr_base: type
    _bpsr_arguments: ClassVar[tuple[Recipe, bool]]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """For from_config, whose result averages as the original does."""
        super().__init__(*arguments, **options)
        distribute(self, *self._bpsr_arguments)

    @property
    def _bpsr_choice(self) -> Choice:  # type: ignore[override]
        return self._bpsr.recipe.choice

    def apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        own_apply = super().apply  # type: ignore[misc]
        return self._bpsr_apply(own_apply, grads, trainable_variables)

    def pull_weights(self) -> None:
        """In asynchronous training, takes the servers' weights without a step."""
        pull_weights(self._bpsr.traded.values())

    def set_weights(self, weights: Any) -> None:
        """They hold none of the compressor's state, which thus starts afresh."""
        super().set_weights(weights)  # type: ignore[misc]
        for each in _parts(self):
            saving.states_of(each).load(None)

    def save_assets(self, dir_path: str) -> None:
        if hasattr(super(), "save_assets"):
            super().save_assets(dir_path)  # type: ignore[misc]
        saving.write_recipe(self._bpsr.recipe, dir_path)

    def _bpsr_apply(
        self: Any, own_apply: Callable[..., Any], grads: Sequence[Any], trainable_variables: Any
    ) -> Any:
        state = self._bpsr
        given = self._trainable_variables if trainable_variables is None else trainable_variables
        variables, grads = list(given), list(grads)
        if state.is_applying or not grads or len(grads) != len(variables):
            return own_apply(grads, variables or None)
        if recipe_of(self) is None:
            state.taken_momentum = 0.0
            return own_apply(grads, variables)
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
        if not self.built:  # As apply would, since states go by the variables' places in it.
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
            self.built = True
        factors = state.taken_momentum, rate, self.scale_loss(1.0)
        is_scaled = isinstance(self, _LossScale)
        return recipe.exchange(grads, variables, self._bpsr_state_of, *factors, is_scaled)

    def _bpsr_state_of(self: Any, variable: Any) -> State:
        """The innermost optimizer holds it, whose place stays as others are put around it."""
        key, parts = self._var_key(variable), _parts(self)
        for each in reversed(parts):
            if key in each._trainable_variables_indices:
                return saving.states_of(each).for_call(each._trainable_variables_indices[key])
        return State()  # The optimizer is about to refuse it.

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


def _distributed_class(base: type, arguments: tuple[Recipe, bool]) -> type:
    """With base's name and module, so that a saved model loads where there is no bpsr."""
    members = {"__module__": base.__module__, "_bpsr_base": base, "_bpsr_arguments": arguments}
    return type(base.__name__, (_Distributed, base), members)


def distribute(optimizer: Any, recipe: Recipe, needs_job: bool = True) -> Any:
    """Changes optimizer in place, keeping its state. The last recipe given counts."""
    refuse_keras_2(optimizer, "optimizer")
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(
            f"the optimizer is a {type(optimizer).__name__}; pass an instance of "
            "keras.optimizers.Optimizer, or to byteps.tensorflow of tf.compat.v1.train.Optimizer"
        )
    state = _state_in(optimizer) or _State(recipe)
    state.recipe, state.needs_job = recipe, needs_job
    for each in _parts(optimizer):
        plain: type = each._bpsr_base if isinstance(each, _Distributed) else type(each)
        each._handle_deferred_dependencies(CHILD, saving.states_of(each))
        object.__setattr__(each, "__class__", _distributed_class(plain, (recipe, needs_job)))
        each._bpsr = state
    return optimizer


_apply_scaled = _LossScale.apply
_scale_loss = _LossScale.scale_loss
_load_own_variables = keras.optimizers.Optimizer.load_own_variables
_resolve_jit_compile = keras.Model._resolve_auto_jit_compile
_make_train_function = keras.Model.make_train_function
_compile_from_config = keras.Model.compile_from_config


@functools.wraps(_apply_scaled)
def _apply_distributed(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
    """It skips a step whose gradients have overflowed, so it must see the averaged ones, or one
    rank would skip alone. Model.compile adds one by itself, under mixed_float16."""
    own_apply, state = functools.partial(_apply_scaled, self), _state_in(self)
    if isinstance(self, _Distributed) or (state is None and not _under_our_strategy()):
        return own_apply(grads, trainable_variables)
    distribute(self, *((state.recipe, state.needs_job) if state else (Recipe(Rule.SUM),)))
    return self._bpsr_apply(own_apply, grads, trainable_variables)


@functools.wraps(_scale_loss)
def _scale_loss_for_tapes(self: Any, loss: Any) -> Any:
    loss_scales.note(self)
    return _scale_loss(self, loss)


@functools.wraps(_load_own_variables)
def _load_with_states(self: Any, store: Any) -> None:
    """Keras loads them next, and the optimizer may be distributed only later."""
    _load_own_variables(self, store)
    saving.states_of(self)


def _resolve_distributed_jit_compile(self: Any) -> bool:
    """jit_compile="auto" means XLA wherever there is a GPU."""
    return not _state_in(getattr(self, "optimizer", None)) and bool(_resolve_jit_compile(self))


@functools.wraps(_make_train_function)
def _make_current_train_function(self: Any, force: bool = False) -> Any:
    """A step that was traced before the optimizer was distributed would average nothing."""
    recipe = recipe_of(getattr(self, "optimizer", None))
    if recipe is not vars(self).get("_bpsr_traced"):
        vars(self)["_bpsr_traced"], force = recipe, True
    return _make_train_function(self, force)


@functools.wraps(_compile_from_config)
def _compile_as_saved(self: Any, config: Any) -> None:
    _compile_from_config(self, config)
    if saving.was_distributed(config) and getattr(self, "optimizer", None) is not None:
        distribute(self.optimizer, Recipe(), needs_job=False)


def _load_recipe(self: Any, dir_path: str | None) -> None:
    """Keras calls it for a whole model, a pickle or a deep copy, but not in load_weights."""
    if (recipe := saving.read_recipe(dir_path)) is not None:
        distribute(self, recipe, needs_job=False)


_LossScale.apply = _apply_distributed
_LossScale.scale_loss = _scale_loss_for_tapes
keras.optimizers.Optimizer.load_own_variables = _load_with_states
keras.optimizers.Optimizer.load_assets = _load_recipe
keras.Model._resolve_auto_jit_compile = _resolve_distributed_jit_compile
keras.Model.make_train_function = _make_current_train_function
keras.Model.compile_from_config = _compile_as_saved
