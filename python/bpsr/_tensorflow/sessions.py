# mypy: allow-subclassing-any
"""The optimizer and the hook of TensorFlow 1."""

import collections
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._frameworks import momentum, weights
from .._frameworks.basics import is_asynchronous
from .._native import Rule
from .asynchronous import pull_weights, snapshot, trade_weights
from .collectives import broadcast_global_variables
from .gradients import Recipe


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


class Optimizer(tf.compat.v1.train.Optimizer):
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
        combined = self._recipe.exchange(gradients, variables, *self._take_momentum())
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

    def get_slot(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer.get_slot(*arguments, **options)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()
