# mypy: allow-subclassing-any
"""The optimizer and the hook of TensorFlow 1."""

import collections
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._frameworks import momentum, weights
from .._frameworks.basics import is_asynchronous
from .._frameworks.states import State
from .._native import Rule
from .asynchronous import pull_weights, snapshot, trade_weights
from .collectives import broadcast_global_variables
from .gradients import Recipe
from .states import CheckpointsStates, OwnedStates

_states_of_graphs: weakref.WeakKeyDictionary[Any, list[State]] = weakref.WeakKeyDictionary()


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Gives every rank root_rank's variables, once a session has been created or restored."""

    __module__ = "byteps.tensorflow"

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self._broadcast: Any = None

    def begin(self) -> None:
        self._broadcast = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: object) -> None:
        session.run(self._broadcast)


class _Wrapper(tf.compat.v1.train.Optimizer):
    """Its variables, and so its checkpoints, are those of the optimizer that it wraps."""

    _optimizer: Any

    def get_slot(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer.get_slot(*arguments, **options)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()

    def _trackable_children(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer._trackable_children(*arguments, **options)

    def _lookup_dependency(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer._lookup_dependency(*arguments, **options)

    def _create_or_restore_slot_variable(self, *arguments: Any, **options: Any) -> None:
        self._optimizer._create_or_restore_slot_variable(*arguments, **options)

    @property
    def _deferred_dependencies(self) -> Any:
        self._optimizer._maybe_initialize_trackable()
        return self._optimizer._deferred_dependencies


class Optimizer(CheckpointsStates, _Wrapper):
    """Averages in compute_gradients, or in apply_gradients those that came from elsewhere.

    In asynchronous training, it trades steps in apply_gradients.
    """

    def __init__(self, optimizer: Any, name: str | None, use_locking: bool, recipe: Recipe) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer, self._recipe = optimizer, recipe
        is_sgd = isinstance(optimizer, tf.compat.v1.train.MomentumOptimizer)
        self._of_sgd = optimizer._momentum if is_sgd else None
        self._unapplied: collections.Counter[int] = collections.Counter()
        """By a variable's id, the averaged gradients that apply_gradients has yet to be given."""
        self._traded: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        """By a variable's id, its place in the order in which they came."""
        self.bpsr_compression, self._bpsr_choice = OwnedStates(), recipe.choice

    @property
    def compression_state(self) -> OwnedStates:
        """Its save and load are for scripts that use a Saver, which knows only variables."""
        return self.bpsr_compression

    def _state_of(self, variable: Any) -> State:
        number = self._numbers.setdefault(id(variable), len(self._numbers))
        state = self.bpsr_compression.for_call(number)
        if not tf.executing_eagerly():  # Scripts keep the step's operation, and drop the optimizer.
            _states_of_graphs.setdefault(tf.compat.v1.get_default_graph(), []).append(state)
        return state

    def _take_momentum(self) -> tuple[float, Any]:
        """Gives it, and the learning rate that error feedback then follows."""
        if not (taken := momentum.taken(self._recipe.choice, self._of_sgd)):
            return 0.0, 0.0
        self._optimizer._momentum, rate = 0.0, self._optimizer._learning_rate
        if not self._recipe.choice.compresses:  # Fetching gradients then needs no feed for it.
            return taken, 0.0
        return taken, rate() if callable(rate) else rate

    def compute_gradients(self, *arguments: Any, **options: Any) -> list[tuple[Any, Any]]:
        pairs = self._exchange(list(self._optimizer.compute_gradients(*arguments, **options)))
        self._unapplied.update(id(variable) for _, variable in pairs)
        return pairs

    def _is_averaged(self, variable: Any) -> bool:
        """Programs clip or accumulate in between, so the tensor can't tell. A gradient that is
        applied twice may be averaged twice, which changes nothing, but not summed twice."""
        if self._unapplied[id(variable)] > 0:
            self._unapplied[id(variable)] -= 1
            return True
        return id(variable) in self._unapplied and self._recipe.rule is Rule.SUM

    def _exchange(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        if is_asynchronous() or not pairs:
            return pairs
        gradients, variables = zip(*pairs, strict=True)
        taken, rate = self._take_momentum()
        combined = self._recipe.exchange(gradients, variables, self._state_of, taken, rate)
        return list(zip(combined, variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *arguments: Any, **options: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        if not is_asynchronous():
            places = [i for i, (_, each) in enumerate(pairs) if not self._is_averaged(each)]
            for place, pair in zip(places, self._exchange([pairs[i] for i in places]), strict=True):
                pairs[place] = pair
            return self._optimizer.apply_gradients(pairs, *arguments, **options)
        weights.refuse_compression(self._recipe.choice)
        variables = [variable for gradient, variable in pairs if gradient is not None]
        self._traded.update((id(each), each) for each in variables)
        before = snapshot(variables)
        with tf.control_dependencies(before):
            step = self._optimizer.apply_gradients(pairs, *arguments, **options)
        with tf.control_dependencies([step]):
            return trade_weights(variables, before)

    def pull_weights(self) -> Any:
        """In asynchronous training, takes the servers' weights without a step. For a Session,
        returns the operation to run."""
        return pull_weights(self._traded.values())
