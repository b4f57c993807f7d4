"""Asynchronous training: the servers hold the weights, and each rank adds its own steps to them."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._frameworks.weights import meet
from ..._job import Group, Handle
from .._memory import Memory
from . import chain, collectives


@dataclasses.dataclass
class _Held:
    """The servers have one copy of a parameter, however many optimizers step it."""

    name: str
    version: int = 0
    """The parameter's, when it last took the servers' value."""


_held: Any = WeakIdKeyDictionary()


class SharedWeights:
    """One optimizer's parameters. A staleness of 0 leaves that to BPSR_STALENESS."""

    def __init__(self, staleness: int) -> None:
        self._staleness = staleness
        self._group: Group | None = None
        self._parameters: dict[int, torch.Tensor] = {}

    def share(
        self, group: Group, gradients: Iterable[tuple[str, torch.Tensor]], census: str, again: bool
    ) -> None:
        """Gives the servers and the ranks rank 0's value of those that are new to the group.

        Each parameter comes with its gradient's name. A frozen one is shared too, since it may be
        thawed when the ranks can no longer meet.
        """
        if again or group is not self._group:
            self._group, self._parameters = group, {}
        new = []
        for name, parameter in gradients:
            if id(parameter) not in self._parameters and _can_be_trained(parameter):
                _held.setdefault(parameter, _Held(name.replace("Gradient.", "AsyncParam.", 1)))
                new.append(parameter)
        if not new:
            return
        # Weights may only be replaced once every rank's updates of them have finished. They
        # meet under the census's name, since that is what a synchronous rank would be waiting in.
        meet(group, collectives.full_name(census), self._staleness)
        self._exchange("share_weights", new, list(map(_copy, new)))
        self._parameters |= {id(parameter): parameter for parameter in new}

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Adds what is done to the parameters within this to the servers', and takes theirs."""
        thawed = [p for p in self._parameters.values() if p.requires_grad or p.grad is not None]
        if any(parameter._version != _held[parameter].version for parameter in thawed):
            warnings.warn(
                "weights were changed outside step(), and the servers' will replace them; to keep "
                "rank 0's, call the optimizer's share_weights() on every rank",
                stacklevel=4,
            )
        copies = list(map(_copy, thawed))
        yield
        for parameter, copy in zip(thawed, copies, strict=True):
            torch.sub(parameter.detach(), copy, out=copy)
        self._exchange("update_weights", thawed, copies)

    def _start(self, operation: str, name: str, tensor: torch.Tensor) -> Handle[torch.Tensor]:
        assert self._group is not None
        memory, is_update = Memory(tensor.cpu()), operation == "update_weights"
        return self._group.submit(
            operation,
            *[memory.address] * (2 if is_update else 1),
            *(memory.count, memory.type),
            finish=memory.write_back,
            keep=memory,
            name=collectives.full_name(name),
            staleness=self._staleness if is_update else 0,
        )

    def _exchange(
        self, operation: str, parameters: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]
    ) -> None:
        """Sends a tensor for each parameter. None is written unless all have been answered."""
        names = [_held[parameter].name for parameter in parameters]
        handles = [self._start(operation, *each) for each in zip(names, tensors, strict=True)]
        results = chain.start(chain.all_of(handles)).wait()
        for parameter, result in zip(parameters, results, strict=True):
            parameter.detach().copy_(result)
            _held[parameter].version = parameter._version


def _copy(parameter: torch.Tensor) -> torch.Tensor:
    """Row-major, since no rank checks another's layout."""
    return parameter.detach().clone(memory_format=torch.contiguous_format)


def _can_be_trained(parameter: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(parameter):
        return False
    return parameter.is_floating_point() or parameter.is_complex()
