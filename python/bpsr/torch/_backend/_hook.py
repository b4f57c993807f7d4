"""A communication hook for torch's DistributedDataParallel that compresses gradients."""

import functools
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..._frameworks.compression_params import Params, choose
from ..._job import Handle
from ..._native import Error, Rule
from .. import _momentum
from .._memory import Memory
from ._group import ProcessGroup
from ._work import future_of


class CompressionState:
    """What compression_hook may be told.

    compression is text such as "topk:0.01", BytePS's compression_params, or None for
    BPSR_COMPRESSION. optimizer saves finding it by its first step. scaler is the GradScaler, and
    process_group is DDP's, if it has either.
    """

    __module__ = "bpsr.torch"

    def __init__(
        self,
        compression: Params = None,
        *,
        optimizer: Optimizer | None = None,
        scaler: torch.amp.GradScaler | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._choice = choose(compression)
        self._scaler = scaler
        self._process_group = process_group
        self._loss_scale = 0.0
        if optimizer is not None:
            _momentum.adopt(optimizer, self._choice)

    def __getstate__(self) -> dict[str, Any]:
        """A process group can't be pickled, and a DDP that is must use the default one."""
        return vars(self) | {"_process_group": None}


def _as_state(state: object) -> CompressionState:
    if isinstance(state, CompressionState):
        return state
    if isinstance(state, dist.ProcessGroup):
        return CompressionState(process_group=state)
    if state is None or isinstance(state, str | Mapping):
        return CompressionState(state)
    raise ValueError(
        f"compression_hook's state is a {type(state).__name__}; give None, a compressor such as "
        "'onebit', or a bpsr.torch.CompressionState"
    )


class _Names:
    """DDP regroups its buckets, so error feedback is kept under a name for each parameter.

    All ranks meet the parameters in the same order, since that is how DDP matches them.
    """

    def __init__(self) -> None:
        self._names: Any = WeakIdKeyDictionary()
        self._numbers = itertools.count()

    def of(self, parameter: torch.Tensor) -> str:
        name: str | None = self._names.get(parameter)
        if name is None:
            name = f"DDP's parameter {next(self._numbers)}, of shape {list(parameter.shape)}"
            self._names[parameter] = name
        return name


_names: weakref.WeakKeyDictionary[object, _Names] = weakref.WeakKeyDictionary()


@functools.cache
def _averaging() -> Any:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.AVG
    return options


def _start(state: CompressionState, group: ProcessGroup, bucket: GradBucket) -> list[Handle[None]]:
    if state._scaler is not None and bucket.index() == 0:
        state._loss_scale = state._scaler.get_scale()
    names = _names.get(group) or _names.setdefault(group, _Names())
    handles = []
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        call = group.named_call(names.of(parameter))
        with call.checking():
            memory = Memory(gradient, Rule.AVG)
            coding = _momentum.coding(parameter, state._choice, state._loss_scale)
        arguments = (memory.address, memory.address, memory.count, memory.type, Rule.AVG)
        handles.append(
            call.submit("push_pull", *arguments, writes=[memory], gradient=True, **coding)
        )
        _momentum.note_carried(parameter, coding.get("momentum", 0))
    return handles


def compression_hook(state: object, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For DDP's register_comm_hook: averages the gradients, compressed.

    state is None for BPSR_COMPRESSION, a compressor, DDP's process group or a CompressionState.
    """
    known = _as_state(state)
    group: Any = dist.group.WORLD if known._process_group is None else known._process_group
    if not isinstance(group, ProcessGroup):
        raise Error(
            'compression_hook needs a process group of bpsr\'s; call init_process_group("bpsr"), '
            "or give DDP's group as the process_group of a CompressionState"
        )
    buffer = bucket.buffer()
    if buffer.is_sparse or not known._choice.has_effect:
        handles = group.allreduce([buffer], _averaging()).handles
    else:
        handles = _start(known, group, bucket)
    return future_of(handles, buffer, [buffer])


# A pickled DDP names its hook.
compression_hook.__module__ = "bpsr.torch"
