"""Asynchronous training: the servers hold the weights, and each rank adds its own steps to them."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._arrays import Array
from ..._frameworks import server_weights
from ..._frameworks.server_weights import Step
from ..._frameworks.weights import meet
from ..._job import Group
from . import collectives

_names: Any = WeakIdKeyDictionary()
"""The servers have one copy of a parameter, however many optimizers step it."""
_versions: Any = WeakIdKeyDictionary()
"""Each parameter's, when it last took the servers' value."""


class SharedWeights:
    """One optimizer's parameters. A staleness of 0 leaves that to BPSR_STALENESS."""

    def __init__(self, staleness: int) -> None:
        self._staleness = staleness
        self._group: Group | None = None
        self._parameters: dict[str, torch.Tensor] = {}
        _all[next(_numbers)] = self

    def share(
        self, group: Group, gradients: Iterable[tuple[str, torch.Tensor]], census: str, again: bool
    ) -> None:
        """Gives the servers and the ranks rank 0's value of those that the servers lack.

        Each parameter comes with its gradient's name. A frozen one is shared too, since it may be
        thawed when the ranks can no longer meet.
        """
        if again or group is not self._group:
            self._group, self._parameters = group, {}
        new = {}
        for label, parameter in gradients:
            if _can_be_trained(parameter):
                own = collectives.full_name(label.replace("Gradient.", "AsyncParam.", 1))
                if (name := _names.setdefault(parameter, own)) not in self._parameters:
                    new[name] = parameter
        if not new:
            return
        # Weights may only be replaced once every rank's updates of them have finished. They
        # meet under the census's name, since that is what a synchronous rank would be waiting in.
        meet(group, collectives.full_name(census), self._staleness)
        servers = server_weights.of(group)
        arrays = {name: _on_host(parameter) for name, parameter in new.items()}
        # Those that an earlier optimizer has shared hold steps that rank 0 may not have pulled.
        lacking = {name: each for name, each in arrays.items() if not servers.holds(name, each)}
        _write(new, servers.share(arrays if again else lacking))
        self._parameters |= new

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Adds what is done to the parameters within this to the servers', and takes theirs."""
        assert self._group is not None
        thawed = self._thawed()
        before = {name: _on_host(parameter, copy=True) for name, parameter in thawed.items()}
        written = {name: _was_written(parameter) for name, parameter in thawed.items()}
        yield
        steps = {
            name: Step(before[name], _on_host(parameter), written[name])
            for name, parameter in thawed.items()
        }
        _write(thawed, server_weights.of(self._group).trade(steps, self._staleness))

    def send_changes(self) -> None:
        if self._group is None or not self._group.job.is_open:
            return
        servers = server_weights.of(self._group)
        if any(servers.is_changed(name, _on_host(each)) for name, each in self._thawed().items()):
            with self.updating():
                pass

    def _thawed(self) -> dict[str, torch.Tensor]:
        return {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter.requires_grad or parameter.grad is not None
        }


_all: weakref.WeakValueDictionary[int, SharedWeights] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def send_all_changes() -> None:
    """Before the ranks meet to pull. Sent with that pull, a change would be missing from the
    others', and would act on steps that they have made since."""
    for weights in list(_all.values()):
        weights.send_changes()


def _on_host(parameter: torch.Tensor, copy: bool = False) -> Array:
    """In a form that ServerWeights takes."""
    tensor = parameter.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    tensor = tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format)
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _write(parameters: Mapping[str, torch.Tensor], vectors: Mapping[str, Array]) -> None:
    for name, vector in vectors.items():
        parameter = parameters[name].detach()
        if parameter.numel():
            parameter.copy_(torch.from_numpy(vector).view(parameter.dtype).view(parameter.shape))
    # Afterwards, since views of one buffer share a version.
    for name in vectors:
        _versions[parameters[name]] = parameters[name]._version
        collectives.overwritten.discard(parameters[name].untyped_storage())


def _was_written(parameter: torch.Tensor) -> bool:
    is_broadcast = parameter.untyped_storage() in collectives.overwritten
    return is_broadcast or parameter._version != _versions.get(parameter)


def _can_be_trained(parameter: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(parameter):
        return False
    return parameter.is_floating_point() or parameter.is_complex()
