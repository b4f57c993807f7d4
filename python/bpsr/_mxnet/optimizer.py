# mypy: allow-subclassing-any
"""An optimizer, for the Module API, that averages gradients before it applies them."""

import sys
from collections.abc import Callable
from typing import Any

import mxnet as mx

from .._frameworks.basics import is_asynchronous
from .._frameworks.compression_params import Params, choose
from .._frameworks.states import States
from . import steps


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Its attributes are those of the optimizer that it wraps."""

    __module__ = "byteps.mxnet"

    # MXNet's updater then passes all gradients in one call, and they travel together.
    aggregate_num = sys.maxsize

    _states: States

    def __init__(self, optimizer: Any, *, compression_params: Params = None) -> None:
        choice = choose(compression_params)
        self.__dict__.update(_optimizer=optimizer, _choice=choice, _traded={}, _states=States())

    def __getattr__(self, name: str) -> Any:
        if "_optimizer" not in self.__dict__:  # While it is being unpickled.
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._optimizer, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_traded": {}, "_states": self._states.save()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1's pickles have no states."""
        self.__dict__.update(state, _states=States())
        self._states.load(state.get("_states"))

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._step(self._optimizer.update, index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._step(self._optimizer.update_multi_precision, index, weight, grad, state)

    def pull_weights(self, module: Any) -> None:
        """In asynchronous training, takes the servers' weights without a step.

        module is the Module that this updates, which keeps copies of its own, or None.
        """
        if not self._traded:
            return
        with steps.trading_weights(self, self._traded, self._optimizer, self._choice):
            pass
        if module is not None:
            module._params_dirty = True

    def _step(self, update: Callable[..., None], *arguments: Any) -> None:
        if not isinstance(arguments[0], list | tuple):
            arguments = tuple([each] for each in arguments)
        indices, weights, gradients, _ = arguments
        inner, choice = self._optimizer, self._choice
        own = inner.rescale_grad
        if is_asynchronous():
            by_index = dict(zip(indices, weights, strict=True))
            self._traded.update(by_index)
            around = steps.trading_weights(self, by_index, inner, choice)
            rescale = own
        else:
            rescale = steps.common_rescale(gradients, own)
            by_index = dict(zip(indices, gradients, strict=True))
            steps.exchange(self._states, by_index, inner, choice, rescale)
            around = steps.without_taken_momentum(inner, choice)
        most, inner.rescale_grad = inner.aggregate_num, rescale
        try:
            with around:
                for at in range(0, len(indices), most or 1):
                    update(*(each[at : at + most] if most else each[at] for each in arguments))
        finally:
            inner.rescale_grad = own
