"""Operations on a whole list of tensors, as one blocking call.

A framework that runs a call for each tensor runs them in an order of its own, on a few threads, so
ranks can end up waiting for each other. Here all tensors are submitted before any is waited for.

A census comes first. If the ranks' lists differ, every rank fails there, with no tensor sent, and
so their counts of calls stay in step.
"""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _blocks, _elementwise
from .._arrays import Array
from .._compression import Choice, Coding
from .._group import transient_names
from .._job import Handle
from .._native import MOST_URGENT, Error, Rule, Status
from .._objects import allgather_state
from .basics import current_job
from .names import current_names
from .states import State, share_loads

ABSENT = "None"
"""The form of a place that has no tensor."""

STEP = "a step's exchange of gradients"

_tickets = itertools.count()


class Rows(NamedTuple):
    """Some rows of a tensor, whose others are zeros. Rows with the same index add up."""

    values: Array
    indices: Array


Loan = tuple[Array, Array | None] | Rows
"""An input and where its result goes (None: to a new array), or a sparse input."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """A place in a list."""

    label: str
    form: str
    """What the ranks must agree on, in words."""
    lend: Callable[[], Loan] | None = None
    """Called just before the tensor is sent, so it may wait for it. None: there is no tensor."""
    owner: object = None
    """With label, it gives the operation a name that lasts from step to step."""
    is_gradient: bool = False
    state: State | None = None
    """What the compressor keeps for the gradient."""


def describe(dtype: Any, shape: Sequence[int]) -> str:
    return f"{np.dtype(dtype).name} of shape {tuple(shape)}"


class Outcome(NamedTuple):
    results: list[Any]
    ticket: int
    """The same on all ranks, and unlike that of the calls before and after."""


_Finish = Callable[[], Any]
_Start = Callable[[Entry, str, Loan], tuple[list[Handle[Any]], _Finish]]


class _Call(NamedTuple):
    purpose: str
    forms: list[str]
    names: list[str]
    has_gradients: bool

    def tensor(self, place: int) -> str:
        return f"{self.forms[place]} ({self.names[place]})"

    def listing(self) -> str:
        shown = self.names[:2] + ["..."] * (len(self.names) > 2)
        return f" ({', '.join(shown)})" if shown else ""


def _difference(first: _Call, other: _Call, rank: int) -> str:
    """Between rank 0's call and rank's, with the remedy."""
    if first.has_gradients != other.has_gradients:
        stepping, (elsewhere, call) = (
            (0, (rank, other)) if first.has_gradients else (rank, (0, first))
        )
        return (
            f"rank {stepping} exchanges gradients while rank {elsewhere} makes {call.purpose}"
            f"{call.listing()}; every rank must take the same steps, so give them equal numbers "
            "of batches"
        )
    remedy = "every rank must make the same call on the same tensors"
    if first.purpose != other.purpose:
        return f"rank 0 makes {first.purpose} and rank {rank} {other.purpose}; {remedy}"
    if len(first.forms) != len(other.forms):
        return (
            f"rank 0 has {len(first.forms)} tensors{first.listing()} and rank {rank} has "
            f"{len(other.forms)}{other.listing()}; {remedy}"
        )
    place = next(i for i in range(len(first.forms)) if first.tensor(i) != other.tensor(i))
    if (first.forms[place] == ABSENT) != (other.forms[place] == ABSENT):
        remedy += ", with zeros in place of one that it lacks"
    return (
        f"tensor {place} is {first.tensor(place)} on rank 0, but {other.tensor(place)} on rank "
        f"{rank}; {remedy}"
    )


@contextlib.contextmanager
def explaining_timeouts(purpose: str) -> Iterator[None]:
    """The library knows an unnamed call only by its number."""
    try:
        yield
    except Error as error:
        if error.status != Status.TIMEOUT:
            raise
        error.args = (f"{error}; this rank was waiting in {purpose}",)
        raise


@contextlib.contextmanager
def naming(name: str | None, ticket: Any) -> Iterator[str | None]:
    """Gives the name for calls that follow the one that gave ticket, or name itself for None."""
    if ticket is None:
        yield name
        return
    with transient_names():
        yield f"{name} [{int(ticket)}]"


def census(name: str | None, purpose: str, entries: Sequence[Entry]) -> int:
    """Gives a ticket, or raises on every rank."""
    return _census(name, purpose, entries, (False, False))[0]


def _census(
    name: str | None, purpose: str, entries: Sequence[Entry], flags: tuple[bool, bool]
) -> list[int]:
    """After the ticket, gives whether any rank has set each flag."""
    names = current_names()
    call = _Call(
        purpose,
        [each.form for each in entries],
        [names.peek(each.label, each.owner) for each in entries],
        any(each.is_gradient for each in entries),
    )
    digest = int.from_bytes(hashlib.blake2b(repr(call).encode(), digest_size=7).digest(), "little")
    own = [digest, -digest, next(_tickets) if current_job().rank == 0 else 0, *flags]
    with explaining_timeouts(STEP if call.has_gradients else purpose):
        most, minus_least, *agreed = _elementwise.push_pull(
            np.array(own, np.int64), rule=Rule.MAX, name=name, priority=MOST_URGENT
        )
    if most != -minus_least:
        calls = allgather_state(call, name=name)
        rank = next(rank for rank, each in enumerate(calls) if each != calls[0])
        difference = _difference(calls[0], calls[rank], rank)
        raise Error(f"the ranks' calls differ: {difference}", Status.MISMATCH)
    return list(map(int, agreed))


def run_all(entries: Sequence[Entry], start: _Start) -> list[Any]:
    """Makes every call even if one fails, since the peers make theirs."""
    names, world = current_names(), current_job().world
    named = [(names.take(entry.label, entry.owner), entry) for entry in entries]
    handles: list[Handle[Any]] = []
    finishes: list[_Finish] = []
    failure: Exception | None = None
    # From the end, where a backward pass that is still running has begun.
    for name, entry in reversed(named):
        if entry.lend is None:
            finishes.append(lambda: None)
            continue
        try:
            with world.counting_refusals("push_pull", name):
                loan = entry.lend()
            started, finish = start(entry, name, loan)
        except Exception as error:
            failure = failure or error
        else:
            handles += started
            finishes.append(finish)
    concurrent.futures.wait(handles)
    for handle in handles:
        handle.exception()  # The one that is raised stands for them all.
    if failure is not None:
        raise failure
    return [finish() for finish in reversed(finishes)]


def _mean_of(rows: Rows, ranks: int) -> Rows:
    """In float16 each rank's share could vanish, so there the rows of an index are summed first."""
    values, indices = rows
    if values.dtype == np.float16:
        indices, places = np.unique(indices, return_inverse=True)
        values = np.zeros((len(indices), *values.shape[1:]), np.float32)
        np.add.at(values, places, rows.values.astype(np.float32))
    return Rows((values / ranks).astype(rows.values.dtype, copy=False), indices)


def _gather_rows(rows: Rows, name: str, rule: Rule) -> tuple[list[Handle[Any]], _Finish]:
    if rule not in (Rule.SUM, Rule.AVG):
        raise Error(f"sparse tensors can't be combined by {rule.name}; make them dense")
    if rule is Rule.AVG and rows.values.dtype.kind in "iub":
        raise Error("sparse integers can't be averaged row by row; make them dense, or sum them")
    values = _blocks.all_gather_async(rows.values, name=f"{name} [values]")
    indices = _blocks.all_gather_async(rows.indices, name=f"{name} [indices]")

    def finish() -> Rows:
        gathered = Rows(values.wait(), indices.wait())
        return _mean_of(gathered, current_job().size) if rule is Rule.AVG else gathered

    return [values, indices], finish


def _has_overflowed(name: str | None, entries: Sequence[Entry]) -> bool:
    with current_job().world.counting_refusals("push_pull", name):
        loans = (each.lend() for each in entries if each.is_gradient and each.lend)
        return not all(np.isfinite(loan[0]).all() for loan in loans)


def push_pull(
    name: str | None,
    entries: Sequence[Entry],
    rule: Rule,
    coding: Coding | None = None,
    skips_overflows: bool = False,
) -> Outcome:
    """coding applies to the dense entries that are gradients.

    skips_overflows says that the optimizer will skip a step that isn't finite. The compressor's
    state must take nothing from that step, so none of it is sent, and the results are NaN.
    """
    coding = coding or {}
    choice = Choice(coding.get("compression"), bool(coding.get("momentum")))
    has_gradients = any(each.is_gradient for each in entries)
    is_coded = has_gradients and choice.has_effect
    is_guarded = is_coded and skips_overflows and (choice.takes_momentum or choice.keeps_residuals)
    states = [each.state for each in entries]
    flags = is_guarded and _has_overflowed(name, entries), any(s and s.is_loaded for s in states)
    ticket, is_skipped, has_loads = _census(name, f"a push-pull by {rule.name}", entries, flags)
    if has_loads:
        share_loads(states, name)

    def start(entry: Entry, name: str, loan: Loan) -> tuple[list[Handle[Any]], _Finish]:
        if entry.state is not None:
            with current_job().world.counting_refusals("push_pull", name):
                entry.state.prepare(name, is_coded and not isinstance(loan, Rows))
        if isinstance(loan, Rows):
            return _gather_rows(loan, name, rule)
        if is_skipped and entry.is_gradient and loan[0].dtype.kind not in "iub":
            out = np.empty_like(loan[0]) if loan[1] is None else loan[1]
            out[...] = np.nan
            return [], lambda: out
        options: Coding = coding if entry.is_gradient else {}
        handle = _elementwise.push_pull_async(
            loan[0], name=name, out=loan[1], rule=rule, gradient=entry.is_gradient, **options
        )
        return [handle], handle.wait

    return Outcome(run_all(entries, start), ticket)


def broadcast(name: str | None, entries: Sequence[Entry], root: int) -> Outcome:
    """For dense entries."""

    def start(entry: Entry, name: str, loan: Loan) -> tuple[list[Handle[Any]], _Finish]:
        handle = _elementwise.broadcast_async(loan[0], root, out=loan[1], name=name)
        return [handle], handle.wait

    ticket = census(name, f"a broadcast from {root}", entries)
    return Outcome(run_all(entries, start), ticket)
