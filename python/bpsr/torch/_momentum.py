"""Applies SGD's momentum in the compressor, for those who ask for that in compression_params.

The optimizer's groups keep the real momentum, for schedulers and checkpoints. A step whose
gradients already carry it runs on copies of the groups that have none.
"""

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
from torch.utils.weak import WeakIdKeyDictionary

from .._compression import Coding, decay_without_momentum

ParamGroup = dict[str, Any]

ONE_EXCHANGE = (
    'with "momentum": "nesterov", gradients must be averaged once a step; accumulate them under '
    "no_sync() or with backward_passes_per_step, or leave the momentum to the optimizer"
)

_adopted: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
"""Those that _owners has yet to be told of, in order. It is told only when momentum is asked for,
since torch can't swap a tensor that has a weak reference, as Module.to may need to."""
_owners: Any = WeakIdKeyDictionary()
"""Each parameter's latest optimizer, weakly, and the number of its group there."""
_carried: Any = WeakIdKeyDictionary()
"""The momentum that has been applied to the gradient that each parameter now holds."""
_masters: Any = WeakIdKeyDictionary()
"""Where the optimizer steps another tensor with a parameter's gradient: that one, weakly."""
_real_groups: weakref.WeakKeyDictionary[Optimizer, list[ParamGroup]] = weakref.WeakKeyDictionary()


def adopt(optimizer: Optimizer) -> None:
    """Its parameters' gradients are for it, until another is made for them or steps them."""
    _adopted.pop(id(optimizer), None)
    _adopted[id(optimizer)] = optimizer


def _update_owners() -> None:
    for optimizer in list(_adopted.values()):
        _adopted.pop(id(optimizer), None)
        # Lightning's and Accelerate's wrappers.
        if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        _put_back(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                # A sharding optimizer's inner one has other parameters on each rank.
                if not hasattr(_owner_of(parameter)[0], "consolidate_state_dict"):
                    _owners[parameter] = weakref.ref(optimizer), number


def watch_optimizers() -> None:
    """DDP's hook is never told of the optimizer."""
    plain = Optimizer.add_param_group

    @functools.wraps(plain)
    def add_param_group(self: Optimizer, param_group: ParamGroup) -> None:
        plain(self, param_group)
        adopt(self)

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]


def pair(parameter: torch.Tensor, master: torch.Tensor) -> None:
    _masters[parameter] = weakref.ref(master)


def _stepped(parameter: torch.Tensor) -> torch.Tensor:
    master: torch.Tensor | None = _masters[parameter]() if parameter in _masters else None
    return parameter if master is None else master


def _owner_of(parameter: torch.Tensor) -> tuple[Optimizer | None, int]:
    optimizer, number = _owners.get(parameter, (lambda: None, 0))
    return optimizer(), number


def coding(parameter: torch.Tensor) -> Coding:
    """For this step's gradient. Any optimizer but undampened SGD keeps its momentum."""
    _update_owners()
    optimizer, number = _owner_of(_stepped(parameter))
    kind: Any = getattr(optimizer, "_plain_class", type(optimizer))
    if optimizer is None or inspect.unwrap(kind.step) is not inspect.unwrap(SGD.step):
        return {}
    _put_back(optimizer)
    group = optimizer.param_groups[number]
    if group["dampening"] or not 0 < group["momentum"] < 1:
        return {}
    return {"momentum": float(group["momentum"]), "learning_rate": float(group["lr"])}


def note_carried(parameter: torch.Tensor, momentum: float) -> None:
    if not momentum:
        return
    if _stepped(parameter) not in _carried and parameter.requires_grad:
        refuse = functools.partial(_refuse_accumulating, weakref.ref(parameter))
        parameter.register_hook(refuse)  # type: ignore[no-untyped-call]
    _carried[_stepped(parameter)] = momentum


def is_carried(parameter: torch.Tensor) -> bool:
    return bool(_carried.get(_stepped(parameter)))


def note_spent(parameters: Iterable[torch.Tensor]) -> None:
    """Their gradients have been used or thrown away."""
    for parameter in map(_stepped, parameters) if _carried else ():
        if parameter in _carried:
            _carried[parameter] = 0


def _refuse_accumulating(reference: weakref.ref[torch.Tensor], _: object) -> None:
    """After an exchange but no step, either the step was skipped or gradients are adding up."""
    if (parameter := reference()) is not None and is_carried(parameter):
        if parameter.grad is not None and parameter.grad.any():
            raise ValueError(ONE_EXCHANGE)
        note_spent([parameter])


def without_momentum(
    optimizer: Optimizer, group: ParamGroup, parameters: list[torch.Tensor], carried: float
) -> ParamGroup:
    """A copy of SGD's group, for parameters whose gradients carry that momentum."""
    for parameter in parameters:
        # It would be stale by the time that it was used again.
        optimizer.state.get(parameter, {}).pop("momentum_buffer", None)
    decay = decay_without_momentum(group["weight_decay"], carried)
    return group | {"params": parameters, "momentum": 0, "nesterov": False, "weight_decay": decay}


def _lend_groups(optimizer: Optimizer) -> None:
    _put_back(optimizer)
    groups, is_changed = [], False
    for group in optimizer.param_groups:
        by_momentum: dict[float, list[torch.Tensor]] = {}
        for parameter in group["params"]:
            by_momentum.setdefault(_carried.get(parameter, 0), []).append(parameter)
        if others := by_momentum.pop(0, None):
            groups.append(group | {"params": others})
        for carried, parameters in by_momentum.items():
            groups.append(without_momentum(optimizer, group, parameters, carried))
            is_changed = True
    if is_changed:
        if _put_back not in optimizer._optimizer_state_dict_pre_hooks.values():
            # For a checkpoint that is saved or loaded after an exception has cut a step short.
            optimizer.register_state_dict_pre_hook(_put_back)
            optimizer.register_load_state_dict_pre_hook(_put_back)
        _real_groups[optimizer], optimizer.param_groups = optimizer.param_groups, groups


def _put_back(optimizer: Optimizer, *_: object) -> None:
    optimizer.param_groups = _real_groups.pop(optimizer, optimizer.param_groups)


def _before_step(optimizer: Optimizer, arguments: Any, options: Any) -> Any:
    adopt(optimizer)
    if not isinstance(optimizer, SGD):
        return None
    closure = arguments[1] if len(arguments) > 1 else options.get("closure")
    if not callable(closure):
        _lend_groups(optimizer)
        return None

    def evaluate() -> Any:
        loss = closure()
        _lend_groups(optimizer)
        return loss

    return arguments[:1], options | {"closure": evaluate}


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if isinstance(optimizer, SGD):
        _put_back(optimizer)
    note_spent(parameter for group in optimizer.param_groups for parameter in group["params"])


@functools.cache
def watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
