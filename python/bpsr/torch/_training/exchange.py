"""One averaging of a set of gradients, on which the ranks need not agree beforehand.

Dense gradients leave as backward produces them. At the end a census tells every rank what the
others hold, and each then makes the calls that it lacks. A parameter that no rank used costs
nothing, and keeps a gradient of None.
"""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._compression import Choice, Coding
from ..._compression_state import GradientState
from ..._frameworks.casts import Unchanged, check_compressor
from ..._job import Group, Handle
from ..._native import MOST_URGENT, Error, Rule, Status
from .. import _streams
from .._loss_scale import Scaler
from . import chain, collectives, half_range, sparse
from .chain import Stages
from .compression import Compression, Compressor
from .scaling import scaled


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How gradients are combined."""

    compression: Compressor = Compression.none
    rule: Rule = Rule.AVG
    predivide: float = 1.0
    sparse_as_dense: bool = False
    choice: Choice = Choice()
    scaler: Scaler | None = None
    keeps_sparse: bool = False
    """What sparse_as_dense has made dense arrives sparse again."""

    def __post_init__(self) -> None:
        check_compressor(self.compression)

    def predivide_for(self, dtype: torch.dtype) -> float:
        """An average can't overflow, so dividing first only helps to fit a narrower type."""
        narrows = not isinstance(self.compression, Unchanged) or self.choice.has_effect
        return self.predivide if narrows and dtype != torch.float16 else 1.0


class Gradient(NamedTuple):
    """A parameter's part in an exchange. local is None if this rank has nothing to add."""

    name: str
    priority: int
    local: torch.Tensor | None
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    coding: Coding = Coding()
    state: GradientState | None = None


class _Count(NamedTuple):
    """A row of the census: how many ranks each statement is true of."""

    held: int
    sent: int
    changed_since: int
    sparse: int
    sparse_dimensions: int


class _Transfer(NamedTuple):
    handle: Handle[torch.Tensor]
    context: Any = None
    is_dense: bool = True
    is_compressed: bool = True
    momentum: float = 0


_unfinished: set[Handle[None]] = set()


def wait_for_all() -> None:
    """Before leaving or joining, since peers count on the calls that exchanges have yet to make."""
    concurrent.futures.wait(_unfinished.copy())


class Exchange:
    """Only copies are lent to the job, so the program may do what it likes with .grad."""

    def __init__(self, group: Group, recipe: Recipe, resent: set[str]) -> None:
        """resent gains the names of the gradients that changed after they had left."""
        self._resent = resent
        self._group = group
        self._recipe = recipe
        self._transfers: dict[str, _Transfer] = {}
        self._touched: dict[str, Handle[torch.Tensor]] = {}
        """For keeps_sparse: where some rank has an entry."""
        self._changed: set[str] = set()
        self._held: set[str] = set()
        self.started: Handle[None] = Handle()
        """Finishes once every call has been made."""
        self.finished: Handle[None] = Handle()

    def offer(self, gradient: Gradient) -> None:
        """Sends a gradient ahead of close. It may be offered again, if it grows."""
        _streams.note(gradient.device)
        if gradient.name in self._transfers:
            self._changed.add(gradient.name)
        elif gradient.local is not None and not self._is_sparse(gradient.local):
            self._transfers[gradient.name] = self._send_dense(gradient)

    def hold(self, name: str) -> None:
        """In offer's place, for a gradient that must wait for close."""
        (self._resent if name in self._held else self._held).add(name)

    def outdate(self) -> None:
        """What has been sent no longer counts."""
        self._changed.update(self._transfers)

    def close(self, gradients: Sequence[Gradient], name: str, position: int) -> None:
        """Every rank lists the same parameters, and is at the same position in its training."""
        for gradient in gradients:
            if gradient.name not in self._transfers:
                self.offer(gradient)
        census = torch.tensor(list(map(self._count, gradients)), dtype=torch.int32, device="cpu")
        counted = collectives.push_pull(
            self._group, census, Rule.SUM, name, priority=MOST_URGENT, tag=position
        )
        self.started = chain.start(self._complete(gradients, counted))
        self.finished = chain.start(self._finish())
        _unfinished.add(self.finished)
        self.finished.add_done_callback(lambda _: _unfinished.discard(self.finished))

    def arrival(self, name: str) -> Handle[Any]:
        """Finishes when result(name) would not wait."""
        self.started.wait()
        transfer = self._transfers.get(name)
        return self.started if transfer is None else transfer.handle

    def result(self, name: str) -> torch.Tensor | None:
        """Waits for a gradient. Gives None if no rank had one."""
        self.started.wait()
        if (transfer := self._transfers.get(name)) is None:
            return None
        total = transfer.handle.wait()
        if not transfer.is_dense:
            return total
        if total.is_cuda:  # It was made in the hook's stream, and is about to be read in this one.
            total.record_stream(torch.cuda.current_stream(total.device))
        if transfer.is_compressed:
            total = self._recipe.compression.decompress(total, transfer.context)
            total = scaled(total, self._recipe.predivide_for(total.dtype))
        touched = self._touched.get(name)
        return total if touched is None else sparse.from_dense(total, touched.wait())

    def momentum(self, name: str) -> float:
        """That the job has applied to a gradient."""
        transfer = self._transfers.get(name)
        return 0 if transfer is None else transfer.momentum

    def release(self, name: str) -> None:
        """Frees a result that has been used."""
        self._transfers[name] = _Transfer(chain.finished(torch.empty(0)))
        self._touched.pop(name, None)

    def _is_sparse(self, local: torch.Tensor) -> bool:
        return local.is_sparse and not self._recipe.sparse_as_dense

    def _count(self, gradient: Gradient) -> _Count:
        name, local = gradient.name, gradient.local
        is_sparse = local is not None and local.is_sparse
        dimensions = local.sparse_dim() if local is not None and is_sparse else 0
        sent, changed = name in self._transfers, name in self._changed
        return _Count(local is not None, sent, changed, is_sparse, dimensions)

    def _stays_here(self, gradient: Gradient) -> bool:
        return self._group.size == 1 and not gradient.coding.get("momentum")

    def _move(self, gradient: Gradient, wire: torch.Tensor, name: str) -> Handle[torch.Tensor]:
        if self._stays_here(gradient):
            return chain.finished(wire)
        return collectives.push_pull(
            self._group,
            wire,
            self._recipe.rule,
            name,
            in_place=True,
            priority=gradient.priority,
            gradient=gradient.coding,
        )

    def _send_dense(self, gradient: Gradient) -> _Transfer:
        recipe, name = self._recipe, gradient.name
        with collectives.checking(self._group, name):
            if gradient.local is None:
                local = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
            else:
                local = gradient.local.detach().to_dense()
        # Error feedback could not follow a scale that changes with every step.
        if gradient.state is None and half_range.applies(
            recipe.compression, local.dtype, recipe.rule
        ):
            move = functools.partial(self._move, gradient)
            handle = half_range.combine(self._group, local, recipe.rule, name, move)
            return _Transfer(handle, is_compressed=False)
        with collectives.checking(self._group, name):
            wire = scaled(local, 1 / recipe.predivide_for(local.dtype))
            wire, context = self._recipe.compression.compress(wire)
            if wire.untyped_storage().data_ptr() == local.untyped_storage().data_ptr():
                wire = wire.clone(memory_format=torch.contiguous_format)
            if gradient.state is not None and self._stays_here(gradient):
                gradient.state.load(None)  # It would be stale by the time that the job grew again.
            elif gradient.state is not None:
                gradient.state.attach(self._group, str(collectives.full_name(gradient.name)))
        momentum = gradient.coding.get("momentum", 0)
        return _Transfer(self._move(gradient, wire, name), context, momentum=momentum)

    def _send_sparse(self, gradient: Gradient, dimensions: int) -> _Transfer:
        local = gradient.local
        if local is None:
            local = sparse.empty(gradient.shape, dimensions, gradient.dtype, gradient.device)
        handle = sparse.allreduce(
            self._group, local, self._recipe.rule, gradient.name, gradient.priority
        )
        return _Transfer(handle, is_dense=False)

    def _send_touched(self, gradient: Gradient, dimensions: int) -> Handle[torch.Tensor]:
        """A sparse optimizer updates a row that has an entry, even one of zeros."""
        touched = torch.zeros(gradient.shape[:dimensions], dtype=torch.bool, device=gradient.device)
        if gradient.local is not None:
            touched[tuple(gradient.local._indices()) if gradient.local.is_sparse else ...] = True
        name = f"{gradient.name} [touched]"
        return collectives.push_pull(self._group, touched, Rule.SUM, name, in_place=True)

    def _complete(
        self, gradients: Sequence[Gradient], counted: Handle[torch.Tensor]
    ) -> Stages[None]:
        try:
            census = yield counted
        except Error as error:
            for transfer in self._transfers.values():
                transfer.handle.add_done_callback(chain.dismiss)
            if error.status != Status.MISMATCH:
                raise
            raise Error(
                "the ranks are out of step: each must wrap the same parameters in the same order, "
                "with the same asynchronous=, and make as many backward passes and steps as the "
                f"others. A rank that runs out of data should call join() ({error})",
                error.status,
            ) from None
        for gradient, row in zip(gradients, census.tolist(), strict=True):
            count, name = _Count(*row), gradient.name
            if count.sent and name not in self._transfers:
                self._transfers[name] = self._send_dense(gradient)
            if not count.held:
                self._transfers.pop(name, None)
            elif count.changed_since:
                self._resent.add(name)
                self._transfers[name] = self._send_dense(gradient)
            elif not count.sent:
                dimensions = count.sparse_dimensions // count.sparse
                self._transfers[name] = self._send_sparse(gradient, dimensions)
            if count.sent and count.sparse and self._recipe.keeps_sparse:
                dimensions = count.sparse_dimensions // count.sparse
                self._touched[name] = self._send_touched(gradient, dimensions)

    def _finish(self) -> Stages[None]:
        yield self.started
        handles = [transfer.handle for transfer in self._transfers.values()]
        yield from chain.all_of([*handles, *self._touched.values()])
