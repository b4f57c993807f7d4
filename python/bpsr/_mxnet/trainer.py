# mypy: allow-subclassing-any
"""Gluon's trainer, with the gradients of all ranks."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np

from .. import _current
from .._elementwise import push_pull
from .._frameworks import lists
from .._frameworks.basics import is_asynchronous, size
from .._frameworks.compression_params import Params, choose
from .._native import Rule
from . import steps
from .optimizer import DistributedOptimizer
from .parameters import Broadcast, spread


class DistributedTrainer(mx.gluon.Trainer):
    """Gives every rank root_rank's parameters: when it is made, and again in the first forward
    pass that autograd records, by when they have their shapes and the root has loaded any."""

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
        # Or save_states would broadcast, though one rank may call it alone.
        self._params_to_init: list[Any] = []
        self._broadcast = Broadcast(self._params, root_rank, for_training=True)
        if _current.peek() is not None:
            self._broadcast.preview()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """batch_size is this rank's. The gradients are divided by it and by size(), and summed."""
        self._init_params()
        if is_asynchronous():
            self._gather_local(1.0)
            self.update(batch_size, ignore_stale_grad)
        else:
            self._exchange(1 / (batch_size * size()), Rule.SUM)
            self.update(1, ignore_stale_grad)

    def pull_weights(self) -> None:
        """In asynchronous training, takes the servers' weights without a step."""
        if is_asynchronous():
            with self._trading_weights():
                pass

    def _init_params(self) -> None:
        self._broadcast.finish()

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
            spread(gradients)

    def _allreduce_grads(self) -> None:
        """For allreduce_grads(), after which update() divides by the batch size."""
        self._init_params()
        if is_asynchronous():
            self._gather_local(1.0)
        else:
            self._exchange(1.0, Rule.AVG)

    def _exchange(self, factor: float, rule: Rule) -> None:
        """A rank whose backward pass did not reach a parameter counts as zeros."""
        trained = self._trained()
        own = [any(data._fresh_grad for data in each.list_data()) for each in trained.values()]
        with lists.explaining_timeouts(lists.STEP):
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
            spread(trained[index].list_grad())

    @contextlib.contextmanager
    def _trading_weights(self) -> Iterator[None]:
        trained = self._trained()
        weights = {index: param.list_data()[0] for index, param in trained.items()}
        with steps.trading_weights(self, weights, self._optimizer, self._choice):
            yield
        for param in trained.values():
            spread(param.list_data())

    def _update(self, ignore_stale_grad: bool = False) -> None:
        if is_asynchronous():
            with self._trading_weights():
                super()._update(ignore_stale_grad)
            return
        self._create_states(self._trained())
        with steps.without_moved_momentum(self._optimizer, self._choice):
            super()._update(ignore_stale_grad)

    def _create_states(self, trained: dict[int, Any]) -> None:
        """While the optimizer has its momentum, so that they suit a run that doesn't move it."""
        for index, param in trained.items():
            for updater, data in zip(self._updaters, param.list_data(), strict=True):
                if index not in updater.states:
                    weight = data.as_nd_ndarray()
                    state = self._optimizer.create_state_multi_precision(index, weight)
                    updater.states[index], updater.states_synced[index] = state, True
