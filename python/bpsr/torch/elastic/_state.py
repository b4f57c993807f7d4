"""A state that knows PyTorch's objects, and puts their contents back in place."""

import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from ..._compression_state import GradientState
from ..._membership import barrier
from ...elastic import State
from .._checkpoints import states_of
from .._training import reducer, shared_weights
from .._training.asynchronous import Asynchronous
from .._training.state import adopt_groups, broadcast_with_tensors, groups_with_state

T = TypeVar("T")


class _Snapshot(NamedTuple):
    contents: dict[str, Any]
    """Of the attributes that are restored in place."""
    values: dict[str, Any]
    loose_parameters: list[torch.Tensor]


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _hides_learner(value: object) -> bool:
    if not isinstance(value, list | tuple | set | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(isinstance(i, torch.nn.Module | Optimizer) or _hides_learner(i) for i in items)


def _contents(holder: Any) -> Any:
    return groups_with_state(holder) if isinstance(holder, Optimizer) else holder.state_dict()


def _fill(holder: Any, contents: Any) -> None:
    """A module copies what it is given. The others would keep it, and go on to change it."""
    if isinstance(holder, torch.nn.Module):
        holder.load_state_dict(contents)
    elif isinstance(holder, Optimizer):
        adopt_groups(holder, copy.deepcopy(contents))
    else:
        holder.load_state_dict(copy.deepcopy(contents))
    if isinstance(holder, torch.amp.GradScaler):
        # After a step that was cut short, it would take the next gradients for unscaled ones.
        getattr(holder, "_per_optimizer_states", {}).clear()


class TorchState(State):
    """Modules, optimizers and whatever else has state_dict and load_state_dict, such as samplers,
    schedulers and scalers, keep their identity. Other attributes are replaced by copies."""

    __module__ = "bpsr.torch.elastic"

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: Optimizer | None = None,
        **values: Any,
    ) -> None:
        values = {"model": model, "optimizer": optimizer, **values}
        for name in (name for name, value in values.items() if _hides_learner(value)):
            raise ValueError(
                f"{name} holds a module or an optimizer, which would be replaced by a copy while "
                "the original went on training; give each a name of its own, or use a ModuleList"
            )
        super().__init__(**values)

    def _holders(self) -> dict[str, Any]:
        return {name: value for name, value in self._values().items() if _has_state(value)}

    def _parameters(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The modules', and those that only an optimizer has."""
        holders = self._holders().values()
        held: dict[int, torch.Tensor] = {
            id(parameter): parameter
            for each in holders
            if isinstance(each, torch.nn.Module)
            for parameter in each.parameters()
        }
        groups = [g for each in holders if isinstance(each, Optimizer) for g in each.param_groups]
        loose = {id(p): p for group in groups for p in group["params"] if id(p) not in held}
        return list(held.values()), list(loose.values())

    def _snapshot(self) -> _Snapshot:
        holders = self._holders()
        snapshot = _Snapshot(
            {name: _contents(holder) for name, holder in holders.items()},
            {name: value for name, value in self._values().items() if name not in holders},
            [parameter.detach() for parameter in self._parameters()[1]],
        )
        return copy.deepcopy(snapshot)

    def _load(self, snapshot: _Snapshot) -> None:
        holders, (held, loose) = self._holders(), self._parameters()
        if holders.keys() != snapshot.contents.keys() or len(loose) != len(
            snapshot.loose_parameters
        ):
            raise ValueError(
                f"the saved state has {sorted(snapshot.contents)} and this one {sorted(holders)}, "
                "or their optimizers differ; give every rank the same objects, before training"
            )
        for name, holder in holders.items():
            _fill(holder, snapshot.contents[name])
        with torch.no_grad():
            for parameter, saved in zip(loose, snapshot.loose_parameters, strict=True):
                parameter.copy_(saved)
        for parameter in held + loose:
            parameter.grad = None
        super()._load(snapshot.values)
        vars(self).update(holders)

    def _gradients(self) -> dict[Any, GradientState]:
        return super()._gradients() | {
            (name, number): state
            for name, holder in self._holders().items()
            if isinstance(holder, Optimizer)
            for number, state in enumerate(states_of(holder))
        }

    def _broadcast(self, value: T, root: int) -> T:
        gpus = (each.device for kind in self._parameters() for each in kind if each.is_cuda)
        gpu = next(gpus, "cuda")
        return broadcast_with_tensors(value, root, "bpsr.elastic", gpu, self._load_pickle)

    def _forget_job(self) -> None:
        reducer.abandon_all()

    def _asynchronous(self) -> list[Asynchronous]:
        holders = sorted(self._holders().items())
        return [holder for _, holder in holders if isinstance(holder, Asynchronous)]

    def _settle(self) -> None:
        """A rank's own weights lack the steps that others have made since its last."""
        if optimizers := self._asynchronous():
            shared_weights.send_all_changes()
            barrier(name="bpsr.elastic")
            for optimizer in optimizers:
                optimizer.pull_weights()

    def sync(self) -> None:
        super().sync()
        for optimizer in self._asynchronous():
            optimizer.share_weights()
