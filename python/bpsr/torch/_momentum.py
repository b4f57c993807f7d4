"""Gives each gradient's push-pull its optimizer's learning rate and, from SGD, its momentum.

The optimizer's groups are never changed, so schedulers and checkpoints see the real momentum.
Instead, a step whose gradients already carry it runs on copies of the groups that have none.
Every rank must decide alike, so nothing here may depend on when garbage is collected.
"""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _current
from .._compression import Choice, Coding, decay_without_momentum

ParamGroup = dict[str, Any]

_ONE_EXCHANGE = "exchange gradients once a step, with no_sync() or backward_passes_per_step"


class _Owner:
    """An optimizer's options. They outlast it, until another steps its parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        kind: Any = getattr(optimizer, "_plain_class", type(optimizer))
        self.name: str = kind.__name__
        self.is_sgd = inspect.unwrap(kind.step) is inspect.unwrap(SGD.step)
        self.is_adopted = self.is_stepping = self.has_warned = False
        self.obstacle: str | None = None
        """If set, it keeps its momentum for good, and this is the remedy."""
        self._optimizer = weakref.ref(optimizer, self._drop_parameters)
        self._groups: list[ParamGroup] = optimizer.param_groups
        self._is_lending = self._has_lent = False

    def _drop_parameters(self, _: object) -> None:
        self._groups = [group | {"params": []} for group in self._groups]

    def groups(self) -> list[ParamGroup]:
        """The real ones, which it also puts back in the optimizer."""
        if (optimizer := self._optimizer()) is not None:
            if self._is_lending:
                self._is_lending, optimizer.param_groups = False, self._groups
            self._groups = optimizer.param_groups
        return self._groups

    def lend(self, optimizer: Optimizer, groups: list[ParamGroup]) -> None:
        if not self._has_lent:
            # For a checkpoint that is saved or loaded after an exception has cut a step short.
            optimizer.register_state_dict_pre_hook(_put_back)
            optimizer.register_load_state_dict_pre_hook(_put_back)
        self._is_lending = self._has_lent = True
        optimizer.param_groups = groups

    def momentum_to_move(self, group: ParamGroup, choice: Choice) -> float:
        momentum, remedy = group.get("momentum") or group.get("betas", (0,))[0], self.obstacle
        if not momentum:
            return 0
        if self.is_sgd and (group["dampening"] or momentum >= 1):
            remedy = "give it no dampening, and a momentum below 1"
        if self.is_sgd and choice.moves_momentum and remedy is None:
            return float(momentum)
        if not self.has_warned:
            self.has_warned = True
            choice.warn_of_momentum(self.name, remedy)
        return 0


@dataclasses.dataclass(eq=False)
class _Record:
    parameter: weakref.ref[torch.Tensor]
    owner: _Owner | None = None
    previous_owner: _Owner | None = None
    group: int = 0
    carried: float = 0
    """The momentum that has been applied to the gradient that it now holds."""
    is_watched: bool = False


_owners: weakref.WeakKeyDictionary[Optimizer, _Owner] = weakref.WeakKeyDictionary()
# By id, which is fast, and doesn't count as a use of the parameter.
_records: dict[int, _Record] = {}
_jobs_seen: weakref.WeakSet[object] = weakref.WeakSet()


def _keep(parameter: torch.Tensor, record: _Record) -> _Record:
    _watch_steps()
    _records[id(parameter)] = record
    weakref.finalize(parameter, _records.pop, id(parameter), None).atexit = False
    return record


def _record(parameter: torch.Tensor) -> _Record:
    return _records.get(id(parameter)) or _keep(parameter, _Record(weakref.ref(parameter)))


def _claim(optimizer: Optimizer) -> _Owner:
    owner = _owners.get(optimizer) or _owners.setdefault(optimizer, _Owner(optimizer))
    for number, group in enumerate(owner.groups()):
        for record in filter(None, map(_records.get, map(id, group["params"]))):
            if record.owner is not None and record.owner is not owner:
                # A sharding optimizer's inner one has other parameters on each rank.
                if record.owner.is_stepping:
                    continue
                if record.previous_owner is owner:
                    owner.obstacle = record.owner.obstacle = "give each parameter one optimizer"
                record.previous_owner = record.owner
            record.owner, record.group = owner, number
    return owner


def adopt(optimizer: Optimizer, choice: Choice) -> None:
    """Otherwise an optimizer is found by its first step, which then has its own momentum."""
    if not choice.has_effect:
        return
    # Lightning's and Accelerate's wrappers.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            _record(parameter)
    owner = _claim(optimizer)
    owner.is_adopted = True
    for group in owner.groups():
        owner.momentum_to_move(group, choice)


def pair(parameter: torch.Tensor, master: torch.Tensor, choice: Choice) -> None:
    """The optimizer steps master with the gradient of parameter."""
    if choice.has_effect:
        _keep(master, _record(parameter))


def _notice_a_new_job() -> None:
    """Forgets what training has shown, since a rank that is new to the job can't know it."""
    if (job := _current.peek()) is None or job in _jobs_seen:
        return
    _jobs_seen.add(job)
    for record in list(_records.values()):
        record.carried, record.previous_owner = 0, None
        if record.owner is not None:
            record.owner.obstacle = None
            record.owner = record.owner if record.owner.is_adopted else None


def coding(parameter: torch.Tensor, choice: Choice, loss_scale: float) -> Coding:
    """For this step's gradient. If it is given the result, tell note_carried."""
    result = Coding(compression=choice.text)
    if not choice.has_effect:
        return result
    _notice_a_new_job()
    result["loss_scale"] = loss_scale
    record = _record(parameter)
    if record.owner is not None:
        group = record.owner.groups()[record.group]
        result["learning_rate"] = float(group.get("lr") or 0)
        result["momentum"] = record.owner.momentum_to_move(group, choice)
    return result


def note_carried(parameter: torch.Tensor, momentum: float) -> None:
    if momentum:
        record = _record(parameter)
        record.carried = momentum
        if not record.is_watched and parameter.requires_grad:
            record.is_watched = True
            parameter.register_hook(functools.partial(_before_accumulating, record))  # type: ignore[no-untyped-call]


def is_carried(parameter: torch.Tensor) -> bool:
    record = _records.get(id(parameter))
    return record is not None and record.carried != 0


def note_spent(parameters: Iterable[torch.Tensor]) -> None:
    """Their gradients have been used or thrown away."""
    for record in filter(None, map(_records.get, map(id, parameters))):
        record.carried = 0


def note_repeated(parameter: torch.Tensor) -> None:
    """Its gradient is exchanged more than once in a step, and each time would add momentum."""
    if (record := _records.get(id(parameter))) is not None and record.owner is not None:
        record.owner.obstacle = _ONE_EXCHANGE


def _before_accumulating(record: _Record, _: object) -> None:
    """After an exchange but no step, either the step was skipped or gradients are adding up.

    The gradients tell which, and they are the same on every rank.
    """
    if not record.carried or record.owner is None or record.owner.obstacle:
        return
    alike = [each for each in list(_records.values()) if each.owner is record.owner]
    held = [p for each in alike if each.carried and (p := each.parameter()) is not None]
    if any(parameter.grad is not None and parameter.grad.any() for parameter in held):
        record.owner.obstacle = _ONE_EXCHANGE
    else:
        note_spent(held)


def without_momentum(
    optimizer: Optimizer, group: ParamGroup, parameters: list[torch.Tensor], carried: float
) -> ParamGroup:
    """A copy of SGD's group, for parameters whose gradients carry that momentum."""
    for parameter in parameters:
        # It would be stale by the time that it was used again.
        optimizer.state.get(parameter, {}).pop("momentum_buffer", None)
    decay = decay_without_momentum(group["weight_decay"], carried)
    return group | {"params": parameters, "momentum": 0, "nesterov": False, "weight_decay": decay}


def _begin_step(optimizer: Optimizer) -> None:
    owner = _claim(optimizer)
    owner.is_stepping = True
    if not owner.is_sgd:
        return
    groups, is_changed = [], False
    for group in owner.groups():
        by_momentum: dict[float, list[torch.Tensor]] = {}
        for parameter in group["params"]:
            record = _records.get(id(parameter))
            by_momentum.setdefault(record.carried if record else 0, []).append(parameter)
        if others := by_momentum.pop(0, None):
            groups.append(group | {"params": others})
        for carried, parameters in by_momentum.items():
            groups.append(without_momentum(optimizer, group, parameters, carried))
            is_changed = True
    if is_changed:
        owner.lend(optimizer, groups)


def _before_step(optimizer: Optimizer, arguments: Any, options: Any) -> Any:
    closure = arguments[1] if len(arguments) > 1 else options.get("closure")
    if not callable(closure):
        _begin_step(optimizer)
        return None

    def evaluate(*arguments: Any, **options: Any) -> Any:
        loss = closure(*arguments, **options)
        _begin_step(optimizer)
        return loss

    if len(arguments) > 1:
        return (arguments[0], evaluate, *arguments[2:]), options
    return arguments, options | {"closure": evaluate}


def _put_back(optimizer: Optimizer, *_: object) -> None:
    if (owner := _owners.get(optimizer)) is not None:
        owner.is_stepping = False
        owner.groups()


def _after_step(optimizer: Optimizer, *_: object) -> None:
    _put_back(optimizer)
    for group in optimizer.param_groups:
        note_spent(group["params"])


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
