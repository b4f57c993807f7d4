# mypy: allow-subclassing-any
"""BytePS's callbacks for Model.fit."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras
import numpy as np

from .._elementwise import push_pull
from .._frameworks import lists
from .._frameworks.arguments import check_devices, check_flags
from .._frameworks.basics import size
from .._frameworks.tf_keras import refuse_keras_2
from .._native import Rule
from .._tensorflow.collectives import broadcast_variables
from .._tensorflow.gradients import Recipe
from .._tensorflow.strategy import MirroredStrategy
from .optimizer import distribute, innermost, recipe_of

Logs = dict[str, Any] | None
F = TypeVar("F", bound=Callable[..., None])


class _Callback(keras.callbacks.Callback):
    def set_model(self, model: Any) -> None:
        refuse_keras_2(model, "model")
        super().set_model(model)


class BroadcastGlobalVariablesCallback(_Callback):
    """Gives every rank root_rank's weights and optimizer state: before the first batch if all have
    built their model, and again after that batch, when everything has been built.

    If nothing would keep the ranks together afterwards, it makes the optimizer distributed.
    """

    __module__ = "byteps.keras.callbacks"

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        check_devices(device=device)
        self.root_rank = root_rank
        self.broadcast_done = False

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        # Not model.variables, which has the seeds of dropout too.
        self._broadcast_if_all_have(self.model.weights)
        if (optimizer := self.model.optimizer) is None:
            return
        self._see_to_averaging()
        # One rank may have loaded a checkpoint, with a learning rate and a loss scale in it.
        trained = self.model.trainable_variables
        most = push_pull(len(optimizer._trainable_variables), rule=Rule.MAX)
        if not optimizer.built and trained and most == len(trained):
            optimizer.build(trained)
        self._broadcast_if_all_have(optimizer.variables)

    def _see_to_averaging(self) -> None:
        """A train_step of the model's own may use a DistributedGradientTape."""
        model = self.model
        if (
            size() > 1
            and getattr(model.train_step, "__func__", None) is keras.Model.train_step
            and recipe_of(model.optimizer) is None
            and not isinstance(model.distribute_strategy, MirroredStrategy)
        ):
            distribute(model.optimizer, Recipe())
            model.jit_compile = False
            model.make_train_function()

    def _broadcast_if_all_have(self, variables: list[Any]) -> None:
        most, minus_least = push_pull([len(variables), -len(variables)], rule=Rule.MAX)
        if most == -minus_least:
            broadcast_variables(variables, self.root_rank)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            optimizer = self.model.optimizer
            state = [] if optimizer is None else optimizer.variables
            broadcast_variables([*self.model.weights, *state], self.root_rank)
            self.broadcast_done = True


def _metric_entry(name: str, value: Any) -> lists.Entry:
    array = np.asarray(value, np.float64)
    form = lists.describe(array.dtype, array.shape)
    return lists.Entry(f"Metric.{name}", form, lambda: (array, None))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (
        hasattr(value, "__array__") and np.asarray(value).dtype.kind in "fiu"
    )


class MetricAverageCallback(_Callback):
    """Replaces an epoch's logs by their means. It must come before the callbacks that read them."""

    __module__ = "byteps.keras.callbacks"

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        names = sorted(name for name, value in logs.items() if _is_numeric(value))
        entries = [_metric_entry(name, logs[name]) for name in names]
        means = lists.push_pull(None, entries, Rule.AVG).results
        for name, mean in zip(names, means, strict=True):
            logs[name] = mean if mean.ndim else float(mean)


def _refusing_horovods_order(place: int, what: str) -> Callable[[F], F]:
    """Horovod's callbacks take initial_lr first, which puts a rate or a multiplier in the place of
    a number of epochs. By keyword, a fraction of an epoch means what it says."""

    def decorate(init: F) -> F:
        @functools.wraps(init)
        def checked(self: Any, *arguments: Any, **options: Any) -> None:
            value = arguments[place] if place < len(arguments) else 0
            if callable(value) or (isinstance(value, float | np.floating) and 0 < value <= 1):
                raise ValueError(
                    f"{what} is {value!r}; unlike Horovod's, {type(self).__name__} doesn't take "
                    "initial_lr first, so pass its arguments by keyword"
                )
            init(self, *arguments, **options)

        return cast(F, checked)

    return decorate


class LearningRateScheduleCallback(_Callback):
    """From start_epoch until end_epoch, sets the learning rate to initial_lr times multiplier.

    multiplier is a number or a function of the epoch. Unless staircase, that is called before each
    batch, with a fraction. momentum_correction scales the velocity of SGD and RMSprop, which has
    the learning rate in it, along with the rate.

    initial_lr is by default the optimizer's rate when fit begins. A resumed run must give it.
    """

    __module__ = "byteps.keras.callbacks"

    @_refusing_horovods_order(1, "start_epoch")
    def __init__(
        self,
        multiplier: float | Callable[[float], float],
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        initial_lr: float | None = None,
    ) -> None:
        super().__init__()
        check_flags(staircase=staircase, momentum_correction=momentum_correction)
        self.multiplier = multiplier if callable(multiplier) else lambda epoch: multiplier
        self.staircase = staircase or not callable(multiplier)
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.initial_lr = initial_lr
        self.current_epoch = 0
        self._is_rate_assumed = False

    def _learning_rate(self) -> float:
        return float(np.asarray(self.model.optimizer.learning_rate))

    def _set_learning_rate(self, epoch: float) -> None:
        assert self.initial_lr is not None
        optimizer, old = innermost(self.model.optimizer), self._learning_rate()
        optimizer.learning_rate = float(self.initial_lr * self.multiplier(epoch))
        new = self._learning_rate()
        if self.momentum_correction and old not in (0, new):
            for velocity in _velocities(optimizer):
                velocity.assign(velocity * (new / old))

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.initial_lr is None:
            self.initial_lr, self._is_rate_assumed = self._learning_rate(), True
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self.steps_per_epoch:
            raise ValueError(
                f"the length of an epoch is unknown; give {type(self).__name__} or fit() "
                "steps_per_epoch"
            )

    def _multiplier_before(self, epoch: int) -> float:
        """The last that a run up to this epoch would have applied."""
        last = math.ceil(epoch if self.end_epoch is None else min(epoch, self.end_epoch)) - 1
        if last < max(self.start_epoch, 0):
            return 1.0
        if self.staircase:
            return float(self.multiplier(last))
        assert self.steps_per_epoch
        return float(self.multiplier(last + 1 - 1 / self.steps_per_epoch))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        is_assumed, self._is_rate_assumed = self._is_rate_assumed, False
        has_trained = is_assumed and int(innermost(self.model.optimizer).iterations) > 0
        if has_trained and not math.isclose(self._multiplier_before(epoch), 1):
            self.initial_lr = None
            raise ValueError(
                f"training resumes at epoch {epoch}, so the optimizer's rate may already have been "
                f"multiplied; give {type(self).__name__}, and any other such callback, initial_lr"
            )
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            assert self.steps_per_epoch
            self._set_learning_rate(epoch + batch / self.steps_per_epoch)
        elif batch == 0:
            self._set_learning_rate(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._learning_rate()


def _velocities(optimizer: Any) -> list[Any]:
    held: list[Any] = []
    if isinstance(optimizer, keras.optimizers.SGD):
        held = getattr(optimizer, "momentums", [])
    elif isinstance(optimizer, keras.optimizers.RMSprop):
        held = getattr(optimizer, "_momentums", [])
    return [velocity for velocity in held if velocity is not None]


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate batch by batch, from initial_lr / size() to initial_lr."""

    __module__ = "byteps.keras.callbacks"

    @_refusing_horovods_order(0, "warmup_epochs")
    def __init__(
        self,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
        initial_lr: float | None = None,
    ) -> None:
        def multiplier(epoch: float) -> float:
            assert self.steps_per_epoch
            done = min(1.0, (epoch + 1 / self.steps_per_epoch) / warmup_epochs)
            return (1 + done * (size() - 1)) / size()

        super().__init__(
            multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch, initial_lr
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert self.end_epoch is not None
        is_last = epoch < self.end_epoch <= epoch + 1
        if is_last:
            # With steps_per_execution, or an epoch that is cut short, no batch was the last.
            self._set_learning_rate(self.end_epoch)
        super().on_epoch_end(epoch, logs)
        if self.verbose and is_last:
            rate = self._learning_rate()
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {rate:g}.")
