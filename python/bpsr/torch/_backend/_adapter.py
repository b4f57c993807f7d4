"""The backend as a whole process group, for versions of torch that have no BackendBase."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import NAME, _membership
from ._group import Communicator
from ._untraced import untraced

# Untyped, because torch's stubs give each method overloads that differ from version to version.
_Base: Any = dist.ProcessGroup


def _with_shorthands(method: Callable[..., Any]) -> Any:
    """torch's methods have overloads such as allreduce(tensor, op). Its own code turns those into
    the full form, whose last argument is the options, and calls that."""

    @functools.wraps(method)
    def either_form(self: Any, *arguments: Any, **keywords: Any) -> Any:
        last = arguments[-1] if arguments else None
        if "opts" in keywords or hasattr(last, "timeout"):
            return method(self, *arguments, **keywords)
        return getattr(_Base, method.__name__)(self, *arguments, **keywords)

    return either_form


@untraced
class ProcessGroup(Communicator, _Base):  # type: ignore[misc]
    # torch reads these from what _get_backend gives.
    supports_splitting = supports_shrinking = _supports_time_estimate = False

    def __init__(self, options: Any) -> None:
        _Base.__init__(self, options.group_rank, options.group_size)
        self._open(_membership.join(options), is_default=not options.global_ranks_in_group)
        self._store = options.store
        self._name: str = options.group_id
        self._description = ""

    allreduce = _with_shorthands(Communicator.allreduce)
    reduce = _with_shorthands(Communicator.reduce)
    broadcast = _with_shorthands(Communicator.broadcast)
    allgather = _with_shorthands(Communicator.allgather)
    reduce_scatter = _with_shorthands(Communicator.reduce_scatter)
    gather = _with_shorthands(Communicator.gather)
    scatter = _with_shorthands(Communicator.scatter)
    barrier = _with_shorthands(Communicator.barrier)

    _allgather_base = Communicator.all_gather_single
    allgather_into_tensor_coalesced = Communicator.all_gather_single_coalesced
    _reduce_scatter_base = Communicator.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Communicator.reduce_scatter_single_coalesced
    gather_into_tensor = Communicator.gather_single
    alltoall_base = Communicator.all_to_all_single
    recvAnysource = Communicator.recv_anysource
    _start_coalescing = Communicator.start_coalescing
    _end_coalescing = Communicator.end_coalescing

    # ---- What torch otherwise asks of the backends inside a group ----

    @property
    def _device_types(self) -> list[torch.device]:
        # While it builds a group, torch hooks its flight recorder to the C++ backends of one that
        # lists devices.
        is_built = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_built else []

    def get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    _get_backend = get_backend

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


def create(options: Any, backend_options: object = None) -> ProcessGroup:
    return ProcessGroup(options)
