# mypy: allow-subclassing-any
"""Gluon's trainer, with the gradients of all ranks."""

import warnings
from typing import Any

import mxnet as mx
import numpy as np

from .._elementwise import push_pull
from .._frameworks.basics import is_asynchronous, size
from .._frameworks.compression_params import Params, choose
from .._native import Rule
from . import steps
from .collectives import broadcast_arrays
from .optimizer import DistributedOptimizer


class DistributedTrainer(mx.gluon.Trainer):
    """Its first step gives every rank root_rank's parameters."""

    __module__ = "byteps.mxnet"

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        root_rank: int = 0,
        compression_params: Params = None,
    ) -> None:
        self._choice = choose(compression_params)
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer averages the gradients itself, so it uses the optimizer inside "
                "the DistributedOptimizer",
                stacklevel=2,
            )
            self._choice = self._choice if compression_params else optimizer._choice
            optimizer = optimizer._optimizer
        self.root_rank = root_rank
        super().__init__(params, optimizer, optimizer_params, kvstore=None)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """batch_size is this rank's. The gradients are divided by it and by size(), and summed."""
        self._prepare()
        if is_asynchronous():
            self._gather_local(1.0)
            self.update(batch_size, ignore_stale_grad)
        else:
            self._exchange(1 / (batch_size * size()), Rule.SUM)
            self.update(1, ignore_stale_grad)

    def _prepare(self) -> None:
        if not self._kv_initialized:
            self._init_kvstore()
        if self._params_to_init:
            self._init_params()

    def _init_params(self) -> None:
        """Parameters that wait for their shape are broadcast by a later step."""
        waiting: list[Any] = self._params_to_init  # type: ignore[has-type]
        ready = [param for param in waiting if not param._deferred_init]
        arrays = {f"parameter_{self._param2idx[each.name]}": each.list_data()[0] for each in ready}
        broadcast_arrays(arrays, self.root_rank)
        for param in ready:
            _spread(param.list_data())
        self._params_to_init = [param for param in waiting if param._deferred_init]

    def _trained(self) -> dict[int, Any]:
        return {i: param for i, param in enumerate(self._params) if param.grad_req != "null"}

    def _gather_local(self, factor: float) -> None:
        """Gives each of this rank's devices their sum, times factor."""
        for param in reversed(self._trained().values()):
            first, *others = gradients = param.list_grad()
            for other in others:
                first += other.as_in_context(first.context)
            if factor != 1:
                first *= factor
            _spread(gradients)

    def _allreduce_grads(self) -> None:
        """For allreduce_grads(), after which update() divides by the batch size."""
        if is_asynchronous():
            self._gather_local(1.0)
        else:
            self._exchange(1.0, Rule.AVG)

    def _exchange(self, factor: float, rule: Rule) -> None:
        """A rank whose backward pass did not reach a parameter counts as zeros."""
        trained = self._trained()
        own = [any(data._fresh_grad for data in each.list_data()) for each in trained.values()]
        anywhere = push_pull(np.array(own, bool), rule=Rule.MAX).tolist()
        gradients = {}
        for (index, param), is_own, is_fresh in zip(trained.items(), own, anywhere, strict=True):
            if is_fresh:
                gradients[index] = param.list_grad()[0]
            if is_fresh and not is_own:
                param.zero_grad()
                for data in param.list_data():
                    data._fresh_grad = True
        self._gather_local(factor)
        scaler = getattr(self, "_amp_loss_scaler", None)
        loss_scale = 0.0 if scaler is None else float(scaler.loss_scale)
        steps.exchange(self, gradients, rule, self._optimizer, self._choice, loss_scale)
        for index in gradients:
            _spread(trained[index].list_grad())

    def _update(self, ignore_stale_grad: bool = False) -> None:
        trained, optimizer = self._trained(), self._optimizer
        if is_asynchronous():
            weights = {index: param.list_data()[0] for index, param in trained.items()}
            with steps.trading_weights(self, weights, optimizer, self._choice):
                super()._update(ignore_stale_grad)
            for param in trained.values():
                _spread(param.list_data())
            return
        self._create_states(trained)
        with steps.without_moved_momentum(optimizer, self._choice):
            super()._update(ignore_stale_grad)

    def _create_states(self, trained: dict[int, Any]) -> None:
        """While the optimizer has its momentum, so that they suit a run that doesn't move it."""
        for index, param in trained.items():
            for updater, data in zip(self._updaters, param.list_data(), strict=True):
                if index not in updater.states:
                    weight = data.as_nd_ndarray()
                    state = self._optimizer.create_state_multi_precision(index, weight)
                    updater.states[index], updater.states_synced[index] = state, True


def _spread(copies: list[Any]) -> None:
    for other in copies[1:]:
        copies[0].copyto(other)
