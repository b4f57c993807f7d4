"""Hooks a set of parameters, and decides when their gradients are exchanged."""

import collections
import concurrent.futures
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ..._compression import Coding
from ..._compression_state import GradientState
from ..._job import Handle
from ..._native import MOST_URGENT, Rule
from .. import _checkpoints, _loss_scale, _momentum
from . import backward_pass, collectives
from .exchange import Exchange, Gradient, Recipe
from .process_sets import ProcessSet


@dataclasses.dataclass(eq=False)
class _Shared:
    """What all the reducers of a parameter know about it. The latest has its hook."""

    owner: "weakref.ref[Reducer] | None" = None
    hook: RemovableHandle | None = None
    delivered: tuple[weakref.ref[torch.Tensor], int] | None = None
    """The tensor that was given the last sum, and its version then."""

    def holds_sum(self, gradient: torch.Tensor | None, writes_since: int = 0) -> bool:
        """An average may be averaged again, but a sum would count once for each rank."""
        if self.delivered is None or gradient is None:
            return False
        tensor, version = self.delivered
        return gradient is tensor() and gradient._version == version + writes_since


@dataclasses.dataclass(eq=False)
class _Slot:
    name: str
    # Hooks own their reducer. If the optimizer did, then one that was dropped would stop taking
    # part whenever each rank's garbage collector happened to run.
    parameter: weakref.ref[torch.Tensor]
    shared: _Shared
    state: GradientState
    priority: int = backward_pass.LEAST_URGENT
    was_hooked: bool = False


_made: collections.Counter[tuple[int, ...]] = collections.Counter()
_reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()
_shared: Any = WeakIdKeyDictionary()


def restart_all() -> None:
    """After a join, or in a new job, the ranks' counts of their steps no longer agree."""
    for reducer in _reducers:
        reducer.restart()


def abandon_all() -> None:
    """After the job has failed: forgets the step that was under way, and waits for nothing."""
    backward_pass.forget_all()
    for reducer in list(_reducers):
        reducer.abandon()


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
        self.on_abandon: weakref.WeakMethod[Callable[[], None]] | None = None
        self.undelivered: Exchange | None = None
        self.exchanges = 0
        # Counted for each set, since other ranks don't make its reducers.
        self._members = () if process_set.process_set_id == 0 else tuple(process_set.ranks)
        self.number = _made[self._members]
        _made[self._members] += 1
        self.census_name = f"Census #{self.number}"
        self._slots: list[_Slot] = []
        self._slot_of: Any = WeakIdKeyDictionary()
        self._names: set[str] = set()
        self._resent: set[str] = set()
        self._loss_scale = 0.0
        """0 until this rank's own backward has said, which leaves it to the other ranks."""
        self._has_predecessor = False
        self._open: Exchange | None = None
        self._last_started: Handle[None] | None = None
        self._passes = self._steps = self._exchanges_in_step = 0
        self._is_exchanged = False
        _reducers.add(self)
        if recipe.choice.takes_momentum:
            _momentum.watch_steps()

    @property
    def is_outside(self) -> bool:
        """A rank that is not in the process set keeps its own gradients."""
        return bool(self._members) and self.process_set.included() is False

    def track(self, parameters: Iterable[torch.Tensor], names: dict[int, str]) -> None:
        """Adds the parameters that are new. names goes by their ids."""
        for parameter in parameters:
            if (slot := self._slot_of.get(parameter)) is None:
                name = names.get(id(parameter), f"noname.{len(self._slots)}")
                while name in self._names:
                    name += "'"
                self._names.add(name)
                name = f"Gradient.{name}" + (f" #{self.number}" if self.number else "")
                shared = _shared.setdefault(parameter, _Shared())
                self._has_predecessor |= shared.owner is not None
                slot = _Slot(name, weakref.ref(parameter), shared, _checkpoints.claim(parameter))
                self._slot_of[parameter] = slot
                self._slots.append(slot)
                # It may hold a gradient already, which the last exchange left out.
                self._is_exchanged = False
            if not (slot.was_hooked or self.is_outside or torch.nn.parameter.is_lazy(parameter)):
                self._hook(slot, parameter)

    def parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each with its gradient's name."""
        for slot in self._slots:
            if (parameter := slot.parameter()) is not None:
                yield slot.name, parameter

    def state_of(self, parameter: torch.Tensor) -> GradientState:
        slot: _Slot | None = self._slot_of.get(parameter)
        return _checkpoints.state_of(parameter) if slot is None else slot.state

    def _hook(self, slot: _Slot, parameter: torch.Tensor) -> None:
        if not parameter.is_leaf or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        if slot.shared.hook is not None:
            slot.shared.hook.remove()
        slot.shared.owner, slot.was_hooked = weakref.ref(self), True
        # A frozen parameter may be thawed later, and only a thawed one accepts a hook.
        was_thawed, parameter.requires_grad = parameter.requires_grad, True
        hook = functools.partial(self._on_gradient, slot)
        slot.shared.hook = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
        parameter.requires_grad = was_thawed

    def _successor(self, slot: _Slot) -> "Reducer | None":
        """The later reducer that has taken over the parameter's hook."""
        owner = None if slot.shared.owner is None else slot.shared.owner()
        return None if owner is self else owner

    def _is_due(self) -> bool:
        is_idle = self.is_paused or self.is_outside
        return not is_idle and self._passes + 1 >= self.passes_per_exchange

    def _on_gradient(self, slot: _Slot, parameter: torch.Tensor) -> None:
        if self.undelivered is not None and self.undelivered.momentum(slot.name):
            raise ValueError(_momentum.ONE_EXCHANGE)
        # .grad still holds this rank's own part of that, so the next exchange covers it.
        self.undelivered = None
        self._is_exchanged = False
        if slot.shared.holds_sum(parameter.grad, writes_since=1):
            raise AssertionError(
                "with op=Sum, gradients were computed more than backward_passes_per_step times "
                "without being cleared; raise backward_passes_per_step, or call zero_grad()"
            )
        slot.priority = backward_pass.note_gradient(self)
        is_coded = self.recipe.choice.has_effect
        if is_coded:
            self._loss_scale = _loss_scale.current(self.recipe.scaler)
        if not self._is_due():
            return
        # A result that is thrown away would still have advanced momentum and error feedback, and
        # only the first exchange shows which gradients grow after their hook has run.
        if is_coded and (slot.name in self._resent or not self.exchanges):
            self._exchange().hold(slot.name)
            return
        try:
            self._exchange().offer(self._gradient(slot))
        except Exception:
            # Or another model's next pass would end this one, and raise the same again.
            backward_pass.forget(self)
            raise

    def _coding(self, parameter: torch.Tensor) -> Coding:
        choice = self.recipe.choice
        wants_momentum = choice.takes_momentum and not _momentum.is_carried(parameter)
        coding = _momentum.coding(parameter) if wants_momentum else Coding()
        return coding | Coding(compression=choice.text, loss_scale=self._loss_scale)

    def _gradient(self, slot: _Slot, superseded_too: bool = True) -> Gradient:
        parameter = slot.parameter()
        if parameter is None or torch.nn.parameter.is_lazy(parameter):
            return Gradient(slot.name, slot.priority, None)
        local = parameter.grad
        if slot.shared.holds_sum(local) or (self._successor(slot) and not superseded_too):
            local = None
        state = slot.state if self.recipe.choice.has_effect else None
        form = (parameter.shape, parameter.dtype, parameter.device)
        return Gradient(slot.name, slot.priority, local, *form, self._coding(parameter), state)

    def _exchange(self) -> Exchange:
        if self._open is None:
            if self._last_started is not None:
                # Calls of one name match in order, so the last exchange's must come first.
                concurrent.futures.wait([self._last_started])
            self._open = Exchange(self.process_set.group(), self.recipe, self._resent)
            if self._has_predecessor and self.recipe.choice.has_effect:
                self._has_predecessor = False
                _checkpoints.free_the_unreachable()
        return self._open

    def _close(self, superseded_too: bool) -> None:
        closing, self._open = self._exchange(), None
        position = self._steps << 24 | self._exchanges_in_step % 2**24
        self._exchanges_in_step += 1
        self.exchanges += 1
        self._passes = 0
        self._is_exchanged = True
        gradients = [self._gradient(slot, superseded_too) for slot in self._slots]
        closing.close(gradients, self.census_name, position)
        self.undelivered, self._last_started = closing, closing.started

    def _count_pass(self) -> bool:
        """Starts an exchange if one is due, and tells whether backward should wait for it."""
        if not self._is_due():
            self._passes += 1
            return False
        self._close(superseded_too=False)
        if self.on_close is not None and (notify := self.on_close()) is not None:
            notify()
            return False
        return True

    @staticmethod
    def end_pass(reached: Sequence["Reducer"]) -> None:
        # All start before any waits, because other ranks may have met them in another order.
        closed = [reducer for reducer in reached if reducer._count_pass()]
        Reducer._deliver_all(closed + Reducer._call_roll(closed))

    @staticmethod
    def _call_roll(closed: Sequence["Reducer"]) -> list["Reducer"]:
        """Starts the exchanges that only other ranks have, and gives their reducers.

        Otherwise ranks whose passes reached different models would wait for each other for ever.
        """
        rolls = {}
        for members, process_set in {each._members: each.process_set for each in closed}.items():
            group = process_set.group()
            if _made[members] > 1 and group.size > 1:
                marks = torch.zeros(_made[members], dtype=torch.int32, device="cpu")
                marks[[each.number for each in closed if each._members == members]] = 1
                rolls[members] = collectives.push_pull(
                    group, marks, Rule.SUM, "Roll of optimizers and models", priority=MOST_URGENT
                )
        counts = {members: roll.wait().tolist() for members, roll in rolls.items()}
        missing = [
            each
            for each in _reducers
            if each._members in counts and counts[each._members][each.number]
            if each not in closed
        ]
        for reducer in missing:
            reducer._close(superseded_too=False)
        return missing

    @staticmethod
    def _deliver_all(closed: Sequence["Reducer"]) -> None:
        concurrent.futures.wait([each.undelivered.finished for each in closed if each.undelivered])
        for reducer in sorted(closed, key=lambda each: each.number):
            reducer.deliver()

    def flush(self) -> None:
        """Starts an exchange if backward has not: after too few passes, or none on this rank."""
        if self.is_outside:
            return
        if not self._is_exchanged:
            backward_pass.forget(self)
            self._close(superseded_too=True)
            if self.on_close is None:
                self._deliver_all(self._call_roll([self]))
            return
        # Backward left shared parameters to their successors, which may still be accumulating.
        for successor in dict.fromkeys(map(self._successor, self._slots)):
            if successor is not None and successor._passes:
                successor.synchronize()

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
                _momentum.note_carried(parameter, closed.momentum(slot.name))
                if self.recipe.rule == Rule.SUM:
                    slot.shared.delivered = weakref.ref(gradient), gradient._version

    def synchronize(self) -> None:
        self.flush()
        self.deliver()

    def expect_gradients(self) -> None:
        self._is_exchanged = False

    def clear(self) -> None:
        """The gradients so far have been used or thrown away."""
        backward_pass.forget(self)
        _momentum.note_spent(parameter for _, parameter in self.parameters())
        self.undelivered = None
        self._passes, self._loss_scale = 0, 0.0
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

    def abandon(self) -> None:
        if self.on_abandon is not None and (notify := self.on_abandon()) is not None:
            notify()
        self.restart()
        self.clear()
        self._last_started = None
        for slot in self._slots:
            slot.shared.delivered = None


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
