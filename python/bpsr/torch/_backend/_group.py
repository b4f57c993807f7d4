"""The process group that torch calls, under the method names of every supported version."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..._job import Handle, Job
from ..._native import ANY_SOURCE, Error, Status
from . import NAME, _collectives, _sparse
from ._collectives import Call
from ._membership import Membership
from ._order import Order
from ._work import Work

Method = TypeVar("Method", bound=Callable[..., Any])
Tensors = Sequence[Tensor]


def _with_shorthands(method: Method) -> Method:
    """torch's methods have overloads such as allreduce(tensor, op). Its own code turns those into
    the full form, whose last argument is the options, and calls that."""

    @functools.wraps(method)
    def either_form(self: Any, *arguments: Any, **keywords: Any) -> Any:
        last = arguments[-1] if arguments else None
        if "opts" in keywords or hasattr(last, "timeout"):
            return method(self, *arguments, **keywords)
        return getattr(dist.ProcessGroup, method.__name__)(self, *arguments, **keywords)

    return cast(Method, either_form)


def _op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else opts.reduceOp


def _flat(lists: Sequence[Tensors]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _by_dtype(*lists: Tensors) -> list[list[Tensors]]:
    """An operation has one type, while a coalesced call may have several."""
    dtypes = dict.fromkeys(tensor.dtype for tensor in lists[0])
    return [[[t for t in tensors if t.dtype == dtype] for tensors in lists] for dtype in dtypes]


# Untyped, because torch's stubs give each method overloads that differ from version to version.
_Base: Any = dist.ProcessGroup


class ProcessGroup(_Base):  # type: ignore[misc]
    # torch reads these from what _get_backend gives.
    supports_coalescing = False
    supports_splitting = False
    supports_shrinking = False
    _supports_time_estimate = False

    def __init__(self, options: Any, backend_options: object = None) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._membership = Membership(options)
        self._store = options.store
        self._timeout: float = options.timeout.total_seconds()
        self._order = Order(self._membership.group)
        self._name: str = options.group_id
        self._description = ""
        self._batch: list[Work] | None = None

    @property
    def job(self) -> Job:
        return self._membership.group.job

    def _call(self, name: str | None, timeout: datetime.timedelta | None) -> Call:
        if not self._membership.is_open:
            raise Error("the process group has been destroyed; make another", Status.CANCELLED)
        # An unset timeout is negative.
        seconds = 0 if timeout is None else timeout.total_seconds()
        return Call(self._membership.group, name, seconds if seconds > 0 else self._timeout)

    def named_call(self, name: str) -> Call:
        """For a collective that is matched by name, whatever its place among the others."""
        return self._call(name, None)

    def _begin(self, opts: Any) -> tuple[Call, Order]:
        order = self._order.current()
        return self._call(order.name, None if opts is None else opts.timeout), order.branch()

    def _work(self, handles: list[Handle[None]], result: Tensors, after: Order | None) -> Work:
        work = Work(handles, result, after)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _run(
        self, opts: Any, result: Tensors, start: Callable[..., Handle[None]], *arguments: Any
    ) -> Work:
        call, after = self._begin(opts)
        return self._work([start(call, *arguments)], result, after)

    def _run_coalesced(
        self, opts: Any, start: Callable[..., Handle[None]], lists: list[Tensors], *arguments: Any
    ) -> Work:
        call, after = self._begin(opts)
        handles, refusals = [], []
        for parts in _by_dtype(*lists):
            # The peers start the rest whatever happens here.
            try:
                handles.append(start(call, *parts, *arguments))
            except Exception as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]
        return self._work(handles, lists[0], after)

    def _message(self, operation: str, tensors: Tensors, peer: int, tag: int) -> Work:
        handle = _collectives.message(self._call(None, None), operation, tensors, peer, tag)
        return self._work([handle], tensors, None)

    # ---- Collectives ----

    @_with_shorthands
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        if len(tensors) == 1 and tensors[0].is_sparse:
            call, after = self._begin(opts)
            handle = _sparse.all_reduce(call, tensors[0], _op(opts), f"{after.name} sparse")
            return self._work([handle], tensors, after)
        return self._run(opts, tensors, _collectives.reduce, tensors, _op(opts), None)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._run_coalesced(opts, _collectives.all_reduce_many, [tensors], _op(opts))

    @_with_shorthands
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._run(opts, tensors, _collectives.reduce, tensors, _op(opts), opts.rootRank)

    @_with_shorthands
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._run(opts, tensors, _collectives.broadcast, tensors, opts.rootRank)

    @_with_shorthands
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._run(opts, _flat(outputs), _collectives.all_gather, outputs, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(opts, [output], _collectives.all_gather, [output], [input])

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run(opts, _flat(outputs), _collectives.all_gather_lists, outputs, inputs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run_coalesced(opts, _collectives.all_gather_many, [outputs, inputs])

    @_with_shorthands
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        return self._run(opts, outputs, _collectives.reduce_scatter, outputs, inputs, _op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(opts, [output], _collectives.reduce_scatter, [output], [input], _op(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        start = _collectives.reduce_scatter_many
        return self._run_coalesced(opts, start, [outputs, inputs], _op(opts))

    @_with_shorthands
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._run(opts, _flat(outputs), _collectives.gather, outputs, inputs, opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root = 0 if opts is None else opts.rootRank
        return self._run(opts, [output], _collectives.gather, [output], [input], root)

    @_with_shorthands
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        return self._run(opts, outputs, _collectives.scatter, outputs, inputs, opts.rootRank)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run(opts, outputs, _collectives.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        splits = (output_split_sizes, input_split_sizes)
        return self._run(opts, [output], _collectives.all_to_all_single, output, input, *splits)

    @_with_shorthands
    def barrier(self, opts: Any) -> Work:
        return self._run(opts, [], _collectives.barrier)

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any operation that times out names the ranks that it lacks."""
        call, _ = self._begin(None)
        _collectives.barrier(self._call(call.name, timeout)).wait()

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._message("receive", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._message("receive", tensors, ANY_SOURCE, tag)

    def start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def end_coalescing(self, device: torch.device) -> Work:
        works, self._batch = self._batch or [], None
        handles = [handle for work in works for handle in work.handles]
        return Work(handles, _flat([work.tensors for work in works]))

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single
    recvAnysource = recv_anysource
    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    # ---- What torch otherwise asks of the C++ backends inside a group ----

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._membership.leave()

    def abort(self) -> None:
        # Otherwise a rank that serves others would wait for them to leave.
        if self._membership.is_default and self._membership.is_open:
            with contextlib.suppress(Error):
                self.job.abort("the default process group was aborted")
        self.shutdown()

    @property
    def _device_types(self) -> list[torch.device]:
        # While it builds a group, torch hooks its flight recorder to the C++ backends of one that
        # lists devices.
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _set_default_timeout = set_timeout
    _get_backend = get_backend
