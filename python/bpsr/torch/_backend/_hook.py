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

from ..._compression import Coding
from ..._compression_state import GradientState
from ..._frameworks.compression_params import Params, choose
from ..._job import Handle
from ..._native import Error, Rule
from .. import _backward, _checkpoints, _loss_scale, _momentum
from .._memory import Memory
from ._futures import future_of
from ._group import Communicator, communicator_of


class CompressionState:
    """What compression_hook may be told.

    compression is text such as "topk:0.01", BytePS's compression_params, or None for
    BPSR_COMPRESSION. process_group is DDP's. The optimizer and torch's GradScaler are found
    without being given; scaler may be anything with get_scale().
    """

    __module__ = "bpsr.torch"

    def __init__(
        self,
        compression: Params = None,
        *,
        optimizer: Optimizer | None = None,
        scaler: _loss_scale.Scaler | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._choice = choose(compression)
        self._scaler = scaler
        self._process_group = process_group
        self._states: dict[GradientState, None] = {}
        """In the order in which DDP has brought their parameters."""
        self._loaded: dict[int, torch.Tensor] | None = None
        """For the parameters that it has yet to bring."""
        if self._choice.takes_momentum:
            _momentum.watch_steps()
        if optimizer is not None:
            _momentum.adopt(optimizer)

    def state_dict(self) -> dict[str, Any]:
        """What an optimizer's state_dict has too, for one that doesn't step DDP's parameters."""
        return {_checkpoints.KEY: _checkpoints.pack(self._saved())}

    def _saved(self) -> dict[int, torch.Tensor]:
        return _checkpoints.as_dict(list(self._states)) | (self._loaded or {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved = _checkpoints.unpack(state_dict)
        _checkpoints.load_dict(list(self._states), saved)
        self._loaded = {n: each.clone() for n, each in saved.items() if n >= len(self._states)}

    def _state_of(self, parameter: torch.Tensor) -> GradientState:
        state = _checkpoints.state_of(parameter)
        if state not in self._states:
            if self._loaded is not None:
                saved = self._loaded.pop(len(self._states), None)
                state.load(None if saved is None else saved.cpu())
            self._states[state] = None
        return state

    def __getstate__(self) -> dict[str, Any]:
        """A process group can't be pickled, and a DDP that is must use the default one."""
        loaded = self._saved() or None
        return vars(self) | {"_process_group": None, "_states": {}, "_loaded": loaded}

    def __setstate__(self, values: dict[str, Any]) -> None:
        CompressionState.__init__(self)
        vars(self).update(values)
        if self._choice.takes_momentum:
            _momentum.watch_steps()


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


def _coding(state: CompressionState, parameter: torch.Tensor) -> Coding:
    coding = _momentum.coding(parameter) if state._choice.takes_momentum else Coding()
    coding["compression"] = state._choice.text
    if _backward.is_running():
        coding["loss_scale"] = _loss_scale.current(state._scaler)
        _momentum.note_carried(parameter, coding.get("momentum", 0))
    else:
        # In DDP's join(), whose schedule and scaler stopped with its data: it follows the others.
        coding.pop("learning_rate", None)
    return coding


def _start(state: CompressionState, group: Communicator, bucket: GradBucket) -> list[Handle[None]]:
    names = _names.get(group) or _names.setdefault(group, _Names())
    handles = []
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        name = names.of(parameter)
        call = group.named_call(name)
        with call.checking():
            memory, coding = Memory(gradient, Rule.AVG), _coding(state, parameter)
            state._state_of(parameter).attach(call.group, name)
        arguments = (memory.address, memory.address, memory.count, memory.type, Rule.AVG)
        handles.append(
            call.submit("push_pull", *arguments, writes=[memory], gradient=True, **coding)
        )
    return handles


calls = 0
"""Of compression_hook, to tell whether another hook passes its buckets on."""


def compression_hook(state: object, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For DDP's register_comm_hook: averages the gradients, compressed.

    state is None for BPSR_COMPRESSION, a compressor, DDP's process group or a CompressionState.
    """
    global calls
    calls += 1
    known = _as_state(state)
    buffer = bucket.buffer()
    group = communicator_of(known._process_group or dist.group.WORLD, buffer.device)
    if group is None:
        raise Error(
            'compression_hook needs a process group of bpsr\'s; call init_process_group("bpsr"), '
            "or give DDP's group as the process_group of a CompressionState"
        )
    if buffer.is_sparse or not known._choice.has_effect:
        handles = group.allreduce([buffer], _averaging()).handles
    else:
        handles = _start(known, group, bucket)
    return future_of(handles, buffer, [buffer])


# A pickled DDP names its hook.
compression_hook.__module__ = "bpsr.torch"
