"""Hooks a set of parameters, and decides when their gradients are exchanged."""

import collections
import concurrent.futures
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ..._job import Handle
from ..._native import Rule
from . import backward_pass
from .exchange import Exchange, Gradient, Recipe
from .process_sets import ProcessSet


@dataclasses.dataclass(eq=False)
class _Slot:
    name: str
    # Hooks own their reducer. If the optimizer did, then one that was dropped would stop taking
    # part whenever each rank's garbage collector happened to run.
    parameter: weakref.ref[torch.Tensor]
    priority: int = backward_pass.LEAST_URGENT
    hook: RemovableHandle | None = None
    is_superseded: bool = False
    delivered: tuple[weakref.ref[torch.Tensor], int] | None = None
    """The tensor that was given the last sum, and its version then."""

    def holds_sum(self, gradient: torch.Tensor | None, writes_since: int = 0) -> bool:
        """An average may be averaged again, but a sum would count once for each rank."""
        if self.delivered is None or gradient is None:
            return False
        tensor, version = self.delivered
        return gradient is tensor() and gradient._version == version + writes_since


_made: collections.Counter[tuple[int, ...]] = collections.Counter()
_reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()
_hooked_by: Any = WeakIdKeyDictionary()


def restart_all() -> None:
    """After a join, or in a new job, the ranks' counts of their steps no longer agree."""
    for reducer in _reducers:
        reducer.restart()


class Reducer:
    """Exchanges gradients at the end of every passes_per_exchange-th backward pass.

    Ranks must make their reducers in the same order: that tells equal parameter names apart.
    """

    def __init__(self, recipe: Recipe, process_set: ProcessSet) -> None:
        self.recipe = recipe
        self.process_set = process_set
        self.passes_per_exchange = 1
        self.is_paused = False
        self.on_close: weakref.WeakMethod[Callable[[], None]] | None = None
        """If set, backward calls it and doesn't wait for the exchange."""
        self.undelivered: Exchange | None = None
        self.exchanges = 0
        # Counted for each set, since other ranks don't make its reducers.
        members = () if process_set.process_set_id == 0 else tuple(process_set.ranks)
        self._number = _made[members]
        _made[members] += 1
        self._slots: list[_Slot] = []
        self._slot_of: Any = WeakIdKeyDictionary()
        self._names: set[str] = set()
        self._open: Exchange | None = None
        self._last_started: Handle[None] | None = None
        self._passes = self._steps = self._exchanges_in_step = 0
        self._is_exchanged = False
        _reducers.add(self)

    def track(self, parameters: Iterable[torch.Tensor], names: dict[int, str]) -> None:
        """Adds the parameters that are new. names goes by their ids."""
        for parameter in parameters:
            if (slot := self._slot_of.get(parameter)) is None:
                name = names.get(id(parameter), f"noname.{len(self._slots)}")
                while name in self._names:
                    name += "'"
                self._names.add(name)
                name = f"Gradient.{name}" + (f" #{self._number}" if self._number else "")
                slot = self._slot_of[parameter] = _Slot(name, weakref.ref(parameter))
                self._slots.append(slot)
            if slot.hook is None and not torch.nn.parameter.is_lazy(parameter):
                self._hook(slot, parameter)

    def parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each with its gradient's name."""
        for slot in self._slots:
            if (parameter := slot.parameter()) is not None:
                yield slot.name, parameter

    def _hook(self, slot: _Slot, parameter: torch.Tensor) -> None:
        if not parameter.is_leaf or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        if (earlier := _hooked_by.get(parameter)) is not None:
            earlier.hook.remove()
            earlier.is_superseded = True
        _hooked_by[parameter] = slot
        # A frozen parameter may be thawed later, and only a thawed one accepts a hook.
        was_thawed, parameter.requires_grad = parameter.requires_grad, True
        hook = functools.partial(self._on_gradient, slot)
        slot.hook = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
        parameter.requires_grad = was_thawed

    def _is_due(self) -> bool:
        return not self.is_paused and self._passes + 1 >= self.passes_per_exchange

    def _on_gradient(self, slot: _Slot, parameter: torch.Tensor) -> None:
        # .grad still holds this rank's own part of that, so the next exchange covers it.
        self.undelivered = None
        self._is_exchanged = False
        if slot.holds_sum(parameter.grad, writes_since=1):
            raise AssertionError(
                "with op=Sum, gradients were computed more than backward_passes_per_step times "
                "without being cleared; raise backward_passes_per_step, or call zero_grad()"
            )
        slot.priority = backward_pass.note_gradient(self)
        if self._is_due():
            self._exchange().offer(self._gradient(slot))

    def _gradient(self, slot: _Slot, superseded_too: bool = True) -> Gradient:
        parameter = slot.parameter()
        if parameter is None or torch.nn.parameter.is_lazy(parameter):
            return Gradient(slot.name, slot.priority, None)
        local = parameter.grad
        if slot.holds_sum(local) or (slot.is_superseded and not superseded_too):
            local = None
        return Gradient(slot.name, slot.priority, local, parameter.shape, parameter.dtype)

    def _exchange(self) -> Exchange:
        if self._open is None:
            if self._last_started is not None:
                # Calls of one name match in order, so the last exchange's must come first.
                concurrent.futures.wait([self._last_started])
            self._open = Exchange(self.process_set.group(), self.recipe)
        return self._open

    def _close(self, superseded_too: bool) -> Exchange:
        closing, self._open = self._exchange(), None
        position = self._steps << 24 | self._exchanges_in_step % 2**24
        self._exchanges_in_step += 1
        self.exchanges += 1
        self._passes = 0
        self._is_exchanged = True
        gradients = [self._gradient(slot, superseded_too) for slot in self._slots]
        closing.close(gradients, f"Census #{self._number}", position)
        self.undelivered, self._last_started = closing, closing.started
        return closing

    def end_pass(self) -> Handle[None] | None:
        if not self._is_due():
            self._passes += 1
            return None
        closed = self._close(superseded_too=False)
        if self.on_close is not None and (notify := self.on_close()) is not None:
            notify()
            return None
        return closed.finished

    def flush(self) -> None:
        """Starts an exchange if backward has not: after too few passes, or none on this rank."""
        if not self._is_exchanged:
            backward_pass.forget(self)
            self._close(superseded_too=True)

    def deliver(self) -> None:
        """Waits for the exchange, and puts its results in .grad."""
        if (closed := self.undelivered) is None:
            return
        # Before letting go of it, so that a wait that was interrupted can be repeated.
        concurrent.futures.wait([closed.finished])
        self.undelivered = None
        closed.finished.wait()
        for slot in self._slots:
            parameter, total = slot.parameter(), closed.result(slot.name)
            if parameter is not None and total is not None:
                gradient = set_gradient(parameter, total)
                if self.recipe.rule == Rule.SUM:
                    slot.delivered = weakref.ref(gradient), gradient._version

    def synchronize(self) -> None:
        self.flush()
        self.deliver()

    def expect_gradients(self) -> None:
        self._is_exchanged = False

    def clear(self) -> None:
        """The gradients so far have been used or thrown away."""
        backward_pass.forget(self)
        self.undelivered = None
        self._passes = 0
        self._is_exchanged = False
        if self._open is not None:
            self._open.outdate()

    def count_step(self) -> None:
        self.clear()
        self._steps += 1
        self._exchanges_in_step = 0

    def restart(self) -> None:
        self._open = None
        self._steps = self._exchanges_in_step = 0


def set_gradient(parameter: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Writes in place where it can, since .grad may be a view that the program relies on."""
    gradient = parameter.grad
    with torch.no_grad():
        if total.is_sparse:
            gradient = parameter.grad = total
        elif gradient is not None and not gradient.is_sparse:
            gradient.copy_(total)
        elif parameter.is_contiguous():
            gradient = parameter.grad = total
        else:
            # Fused optimizers assume that a gradient is laid out like its parameter.
            gradient = parameter.grad = torch.empty_like(parameter).copy_(total)
    return gradient
