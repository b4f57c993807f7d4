"""A process group's calls, under the names that torch gives a backend's methods."""

import datetime
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._handle import DONE
from ..._job import Handle, Job
from ..._native import ANY_SOURCE, Error
from . import _collectives, _direct, _gradients, _sparse
from ._collectives import Call
from ._futures import follow_collect_all, when_done
from ._membership import Membership
from ._order import Order, Place, ends_of
from ._own_messages import OwnMessages
from ._untraced import untraced
from ._work import Work

Tensors = Sequence[Tensor]
Start = Callable[..., Handle[None]]
Direct = Callable[..., Handle[None] | None]

# It tells the flight recorder of a success without a call to Python.
_FINISHED: Any = torch._C._distributed_c10d.FakeWork()
_TORCHS_NAMES = vars(dist.distributed_c10d)


def _op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else opts.reduceOp


def _root(opts: Any) -> int:
    return 0 if opts is None else opts.rootRank


def _flat(lists: Sequence[Tensors]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _by_dtype(*lists: Tensors) -> list[list[Tensors]]:
    """An operation has one type, while a coalesced call may have several."""
    dtypes = dict.fromkeys(tensor.dtype for tensor in lists[0])
    return [[[t for t in tensors if t.dtype == dtype] for tensors in lists] for dtype in dtypes]


def _barrier(call: Call, order: Order) -> Handle[None]:
    """It ends after the rank's earlier collectives and their callbacks, as Gloo's does."""
    # Not collect_all's, which may follow something that comes after the barrier.
    callbacks = ends_of(each for each in order.callbacks() if each.place.order is order)
    earlier = list(call.in_flight)
    own = call.submit("barrier")
    if not earlier and not callbacks:
        return own
    both: Handle[None] = Handle()

    def follow() -> None:
        for handle in earlier:
            if handle._follow is not None:
                handle._follow()

    def settle() -> None:
        both._follow = follow
        if own.failure is None:
            both.set_result(None)
        else:
            both.set_exception(own.failure)

    when_done([*earlier, *callbacks, own], settle)
    return both


class _Batch:
    """The calls between start_coalescing and end_coalescing."""

    def __init__(self, communicator: "Communicator") -> None:
        self.works: list[Work] = []
        self.has_ended = False
        self._managed = [each for each in list(_managed()) if communicator_of(each) is communicator]

    def is_open(self) -> bool:
        # _coalescing_manager never ends a batch whose coalesced call raises, but does forget it.
        return not self.has_ended and all(group in _managed() for group in self._managed)


def _managed() -> Collection[dist.ProcessGroup]:
    return dist.distributed_c10d._world.pg_coalesce_state


class _Thread(threading.local):
    batch: _Batch | None = None


@untraced
class Communicator:
    """All that the backend and its adapter share. They add torch's base class."""

    # Were it true, batch_isend_irecv would give one Work in all, where Gloo gives one for each
    # message. torch asks this for nothing else, and coalesces without it.
    supports_coalescing = False

    def _open(self, membership: Membership, *, is_default: bool) -> None:
        self._membership, self._is_default = membership, is_default
        self._thread = _Thread()
        self._own_messages: OwnMessages | None = None
        _gradients.watch()
        follow_collect_all()

    @property
    def job(self) -> Job:
        return self._membership.job

    def named_call(self, name: str) -> Call:
        """For a collective that is matched by name, whatever its place among the others."""
        membership = self._membership
        return Call(membership.group, name, membership.timeout, membership.collectives)

    def _begin(self, opts: Any) -> tuple[Call, Place]:
        membership = self._membership
        # An unset timeout is negative.
        seconds = 0 if opts is None else opts.timeout.total_seconds()
        group, timeout = membership.group, seconds if seconds > 0 else membership.timeout
        name, place = membership.order.next(timeout)
        return Call(group, name, timeout, membership.collectives, name is not None), place

    def _work(
        self, kind: str, handles: list[Handle[None]], result: Tensors, place: Place | None = None
    ) -> Work:
        work = Work(kind, handles, result, place)
        if (batch := self._thread.batch) is not None:
            # The manager makes its coalesced call after it has forgotten the batch.
            if batch.is_open() or kind.endswith("_coalesced"):
                work.is_deferred = batch.is_open
                batch.works.append(work)
            else:
                self._thread.batch = None
        return work

    def _run(self, kind: str, opts: Any, result: Tensors, start: Start, *arguments: Any) -> Work:
        call, place = self._begin(opts)
        # Older versions of torch don't say. In a batch, waits are put off.
        call.blocks = not getattr(opts, "asyncOp", True) and self._thread.batch is None
        return self._work(kind, [start(call, *arguments)], result, place)

    def _directly(
        self, kind: str, opts: Any, result: Tensors, start: Direct, *arguments: Any
    ) -> Work | None:
        """None leaves the call to the general way."""
        if self._thread.batch is not None or not _direct.is_open(opts):
            return None
        membership = self._membership
        try:
            if (handle := start(membership, *arguments)) is None:
                return None
        except BaseException:
            membership.order.count += 1
            raise
        # A program that calls a group's method may want the result, but torch's functions don't.
        try:
            is_torchs = sys._getframe(2).f_globals is _TORCHS_NAMES
        except ValueError:
            is_torchs = False
        if is_torchs and handle is DONE:
            membership.order.count += 1
            return _FINISHED  # type: ignore[no-any-return]
        return Work(kind, [handle], result, membership.order.next(membership.timeout)[1])

    def _run_coalesced(
        self, kind: str, opts: Any, start: Start, lists: list[Tensors], *arguments: Any
    ) -> Work:
        call, place = self._begin(opts)
        handles, refusals = [], []
        for parts in _by_dtype(*lists):
            # The peers start the rest whatever happens here.
            try:
                handles.append(start(call, *parts, *arguments))
            except Exception as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]
        return self._work(f"{kind}_coalesced", handles, lists[0], place)

    def _message(self, operation: str, tensors: Tensors, peer: int, tag: int) -> Work:
        membership, is_send = self._membership, operation == "send"
        in_flight = membership.sends.to[peer] if is_send else set()
        call = Call(membership.group, None, membership.timeout, in_flight)
        handle: Handle[None]
        if peer == call.group.rank:
            if self._own_messages is None:
                self._own_messages = OwnMessages(membership)
            handle = self._own_messages.post(operation, tensors, tag, call.timeout)
        else:
            handle = _collectives.message(call, operation, tensors, peer, tag)
        return self._work("send" if is_send else "recv", [handle], tensors)

    # ---- Collectives ----

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        if work := self._directly("all_reduce", opts, tensors, _direct.all_reduce, tensors, opts):
            return work
        if len(tensors) == 1 and tensors[0].is_sparse:
            call, place = self._begin(opts)
            handle = _sparse.all_reduce(call, tensors[0], _op(opts), f"{place.name}, sparse")
            return self._work("sparse_all_reduce", [handle], tensors, place)
        return self._run("all_reduce", opts, tensors, _collectives.reduce, tensors, _op(opts), None)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        start = _collectives.all_reduce_many
        return self._run_coalesced("all_reduce", opts, start, [tensors], _op(opts))

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        start = _collectives.reduce
        return self._run("reduce", opts, tensors, start, tensors, _op(opts), _root(opts))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        if work := self._directly("broadcast", opts, tensors, _direct.broadcast, tensors, opts):
            return work
        return self._run("broadcast", opts, tensors, _collectives.broadcast, tensors, _root(opts))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        start = _collectives.all_gather
        return self._run("all_gather", opts, _flat(outputs), start, outputs, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if work := self._directly("all_gather", opts, [output], _direct.all_gather, output, input):
            return work
        return self._run("all_gather", opts, [output], _collectives.all_gather, [output], [input])

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        start = _collectives.all_gather_lists
        return self._run("all_gather_coalesced", opts, _flat(outputs), start, outputs, inputs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        start = _collectives.all_gather_many
        return self._run_coalesced("all_gather", opts, start, [outputs, inputs])

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        start = _collectives.reduce_scatter
        return self._run("reduce_scatter", opts, outputs, start, outputs, inputs, _op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if work := self._directly(
            "reduce_scatter", opts, [output], _direct.reduce_scatter, output, input, opts
        ):
            return work
        start = _collectives.reduce_scatter
        return self._run("reduce_scatter", opts, [output], start, [output], [input], _op(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        start = _collectives.reduce_scatter_many
        return self._run_coalesced("reduce_scatter", opts, start, [outputs, inputs], _op(opts))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        start = _collectives.gather
        return self._run("gather", opts, _flat(outputs), start, outputs, inputs, _root(opts))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        start = _collectives.gather
        return self._run("gather", opts, [output], start, [output], [input], _root(opts))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        start = _collectives.scatter
        return self._run("scatter", opts, outputs, start, outputs, inputs, _root(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run("all_to_all", opts, outputs, _collectives.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        start, splits = _collectives.all_to_all_single, (output_split_sizes, input_split_sizes)
        return self._run("all_to_all", opts, [output], start, output, input, *splits)

    def barrier(self, opts: Any = None) -> Work:
        return self._run("barrier", opts, [], _barrier, self._membership.order)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """timeout is a timedelta or torch's options. All late ranks are always named."""
        call, _ = self._begin(None)
        timeout = getattr(timeout, "timeout", timeout)
        if timeout is not None and timeout.total_seconds() >= 0:
            call.timeout = timeout.total_seconds()
        try:
            Work("monitored_barrier", [_barrier(call, self._membership.order)], []).wait()
        except Error as error:
            if late := ", ".join(map(str, error.late_ranks)):
                # In the words that scripts look for.
                is_plural = wait_all_ranks or len(error.late_ranks) > 1
                who = f"Ranks {late}" if is_plural else f"Rank {late}"
                limit = f"{call.timeout * 1e3:.0f} ms"
                error.args = (f"{who} failed to pass monitoredBarrier in {limit}: {error}",)
            raise

    # ---- Messages and batches ----

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._message("receive", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._message("receive", tensors, ANY_SOURCE, tag)

    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._end_batch()
        self._thread.batch = _Batch(self)

    def end_coalescing(self, device: torch.device | None = None) -> Work:
        works = self._end_batch()
        handles = [handle for work in works for handle in work.handles]
        return Work("coalesced", handles, _flat([work.tensors for work in works]))

    def _end_batch(self) -> list[Work]:
        batch, self._thread.batch = self._thread.batch, None
        if batch is None:
            return []
        works, batch.works, batch.has_ended = batch.works, [], True
        return works

    # ---- The group itself ----

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._membership.timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._membership.order.count

    def _wait_for_pending_works(self) -> None:
        self._membership.finish()

    def shutdown(self) -> None:
        self._close(finishes=True)

    def abort(self) -> None:
        # The whole job, or a rank that serves others would wait for them to leave.
        if self._is_default:
            self._membership.abort_job("the default process group was aborted")
        else:
            self._membership.abort("the process group was aborted")
        self._close(finishes=False)

    def _close(self, *, finishes: bool) -> None:
        if self._own_messages is not None:
            self._own_messages.cancel()
            self._own_messages = None
        self._membership.leave(finishes=finishes)


def communicator_of(group: Any, device: torch.device | None = None) -> Communicator | None:
    """bpsr's backend in one of torch's process groups: that device's, or else any."""
    if isinstance(group, Communicator):
        return group
    for each in group._device_types if isinstance(group, dist.ProcessGroup) else ():
        if device is None or device.type == each.type:
            backend = group._get_backend(each)
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
            backend = getattr(backend, "wrapped_pg", backend)
            if isinstance(backend, Communicator):
                return backend
    return None
