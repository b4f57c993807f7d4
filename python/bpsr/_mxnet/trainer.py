# mypy: allow-subclassing-any
"""Gluon's trainer, with the gradients of all ranks."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import mxnet as mx
import numpy as np

from .. import _current
from .._arrays import Array
from .._elementwise import push_pull
from .._frameworks import lists
from .._frameworks.basics import is_asynchronous
from .._frameworks.compression_params import Params, choose
from .._frameworks.states import States
from .._native import Rule
from . import steps, updaters
from .optimizer import DistributedOptimizer
from .parameters import Broadcast, spread


class _States(States):
    batch_size = 0.0
    """Of the first step. Other sizes count relative to it, since allreduce_grads() is told none."""

    def save(self) -> dict[str, Array]:
        saved = super().save()
        return saved and saved | {"batch_size": np.array(self.batch_size)}

    def load(self, saved: Mapping[str, Array] | None) -> None:
        rest = dict(saved or {})
        self.batch_size = float(rest.pop("batch_size", 0.0))
        super().load(rest)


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
        self._states = self._updaters[0].bpsr_states = _States()
        # Or save_states would broadcast, though one rank may call it alone.
        self._params_to_init: list[Any] = []
        self._broadcast = Broadcast(self._params, root_rank, for_training=True)
        if _current.peek() is not None:
            self._broadcast.preview()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """batch_size is this rank's. Each rank's gradients count as divided by it, and averaged."""
        gradients = self._gather_local()
        rescale = float(self._scale / batch_size)
        if not is_asynchronous():
            if self._choice.gives_signs:  # They must be the step as it is, as in BytePS.
                steps.multiply(gradients.values(), rescale)
                rescale, unit = 1.0, 1.0
            else:
                rescale = steps.common_rescale(gradients.values(), rescale)
                if rescale and not self._states.batch_size:
                    self._states.batch_size = self._scale / rescale
                unit = self._states.batch_size
            self._exchange(gradients, rescale * unit)
        self._check_and_rescale_grad(rescale)
        self._update(ignore_stale_grad)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """After allreduce_grads(). Where the ranks' batch sizes differ, all take their mean."""
        if not is_asynchronous():
            least, most = steps.extremes(batch_size)
            batch_size = batch_size if least == most else float(push_pull(float(batch_size)))
        super().update(batch_size, ignore_stale_grad)

    def pull_weights(self) -> None:
        """In asynchronous training, takes the servers' weights without a step."""
        if is_asynchronous():
            with self._trading_weights():
                pass

    def _init_params(self) -> None:
        self._broadcast.finish()

    def _trained(self) -> dict[int, Any]:
        return {i: param for i, param in enumerate(self._params) if param.grad_req != "null"}

    def _gather_local(self) -> dict[int, Any]:
        """Gives each of this rank's devices their sum, and returns the gradients to exchange."""
        self._init_params()
        trained = self._trained()
        reached = {}
        if not is_asynchronous():
            self._share_loaded_states()
            reached = self._reached_anywhere(trained)
        for param in reversed(trained.values()):
            first, *others = gradients = param.list_grad()
            for other in others:
                first += other.as_in_context(first.context)
            spread(gradients)
        return {index: param.list_grad()[0] for index, param in reached.items()}

    def _share_loaded_states(self) -> None:
        """So that one rank alone may call load_states, whose work this repeats."""
        first = self._updaters[0]
        if (states := updaters.loaded_elsewhere(first)) is not None:
            for updater in self._updaters:
                updater.set_states(states)
                updater.optimizer = self._optimizer = first.optimizer
            self._optimizer.param_dict = dict(enumerate(self._params))
        updaters.note_step(first)

    def _reached_anywhere(self, trained: dict[int, Any]) -> dict[int, Any]:
        """A rank whose backward pass did not reach one of them counts as zeros."""
        own = [any(data._fresh_grad for data in each.list_data()) for each in trained.values()]
        with lists.explaining_timeouts(lists.STEP):
            anywhere = push_pull(np.array(own, bool), rule=Rule.MAX).tolist()
        reached = {}
        for (index, param), is_own, is_fresh in zip(trained.items(), own, anywhere, strict=True):
            if is_fresh:
                reached[index] = param
            if is_fresh and not is_own:
                param.zero_grad()
                for data in param.list_data():
                    data._fresh_grad = True
        return reached

    def _allreduce_grads(self) -> None:
        """For allreduce_grads(), after which update() divides by the batch size."""
        gradients = self._gather_local()
        if not is_asynchronous():
            self._exchange(gradients, self._scale)

    def _exchange(self, gradients: dict[int, Any], rescale: float) -> None:
        is_scaled = getattr(self, "_amp_loss_scaler", None) is not None
        steps.exchange(self._states, gradients, self._optimizer, self._choice, rescale, is_scaled)
        for index in gradients:
            spread(self._params[index].list_grad())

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
        with steps.without_taken_momentum(self._optimizer, self._choice):
            super()._update(ignore_stale_grad)

    def _create_states(self, trained: dict[int, Any]) -> None:
        """While the optimizer has its momentum, so that they suit a run in which it keeps that."""
        for index, param in trained.items():
            for updater, data in zip(self._updaters, param.list_data(), strict=True):
                if index not in updater.states:
                    weight = data.as_nd_ndarray()
                    state = self._optimizer.create_state_multi_precision(index, weight)
                    updater.states[index], updater.states_synced[index] = state, True
