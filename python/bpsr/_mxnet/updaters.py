"""Keeps the compressor's state among an Updater's, which trainers and modules save and load.

Importing this patches Updater. What it saves has one more key, which MXNet without bpsr ignores.
"""

import functools
from typing import Any

import mxnet as mx
import numpy as np

from .. import _pickles
from .._elementwise import push_pull
from .._frameworks import lists
from .._frameworks.basics import is_asynchronous, rank, size
from .._frameworks.states import States
from .._native import Rule
from .._objects import broadcast_state
from .optimizer import DistributedOptimizer

_KEY = "bpsr_compression"

_Updater = mx.optimizer.Updater
_get_states, _set_states, _call = _Updater.get_states, _Updater.set_states, _Updater.__call__


def _states_of(updater: Any) -> States | None:
    """A trainer gives its first updater its own."""
    if isinstance(updater.optimizer, DistributedOptimizer):
        return updater.optimizer._states
    return getattr(updater, "bpsr_states", None)


@functools.wraps(_get_states)
def _get_all_states(self: Any, dump_optimizer: bool = False) -> Any:
    states, own = _states_of(self), self.states
    is_in_optimizer = dump_optimizer and isinstance(self.optimizer, DistributedOptimizer)
    if states is not None and not is_in_optimizer and (saved := states.save()):
        self.states = own | {_KEY: saved}
    try:
        return _get_states(self, dump_optimizer)
    finally:
        self.states = own


@functools.wraps(_set_states)
def _set_all_states(self: Any, states: bytes) -> None:
    """The optimizer that was saved replaces a DistributedOptimizer's inner one, and not itself."""
    held, optimizer = _states_of(self), self.optimizer
    _set_states(self, states)
    if held is None:
        return
    saved = self.states.pop(_KEY, None)
    if self.optimizer is not optimizer:
        if isinstance(self.optimizer, DistributedOptimizer):
            saved, self.optimizer = self.optimizer._states.save(), self.optimizer._optimizer
        if isinstance(optimizer, DistributedOptimizer):
            optimizer.__dict__["_optimizer"], self.optimizer = self.optimizer, optimizer
    held.load(saved)
    self.bpsr_is_loaded = True


def loaded_elsewhere(updater: Any) -> bytes | None:
    """Every rank calls it before a step. If some have loaded states since the last and this one
    hasn't, gives those of the first that has, with its optimizer."""
    is_loaded = vars(updater).get("bpsr_is_loaded", False)
    own = np.array([size() - rank() if is_loaded else 0, not is_loaded], np.int64)
    with lists.explaining_timeouts(lists.STEP):
        from_end, has_any_not = push_pull(own, rule=Rule.MAX).tolist()
    if not (from_end and has_any_not):
        return None
    root = size() - from_end
    states: bytes = broadcast_state(updater.get_states(True) if rank() == root else b"", root)
    if is_loaded:
        return None
    # set_states would unpickle anything, so it gets only what has passed this.
    _pickles.load(
        states,
        root,
        [(updater.states, updater.optimizer)],
        "load the states on every rank",
        kinds=(mx.optimizer.Optimizer, mx.lr_scheduler.LRScheduler),
    )
    return states


def note_step(updater: Any) -> None:
    updater.bpsr_is_loaded = False


@functools.wraps(_call)
def _call_with_shared_states(self: Any, index: Any, grad: Any, weight: Any) -> None:
    if isinstance(self.optimizer, DistributedOptimizer) and not is_asynchronous():
        if (states := loaded_elsewhere(self)) is not None:
            parameters = self.optimizer.param_dict  # Which no pickle has.
            self.set_states(states)
            self.optimizer.param_dict = parameters
        note_step(self)
    _call(self, index, grad, weight)


_Updater.get_states, _Updater.set_states = _get_all_states, _set_all_states
_Updater.__call__ = _call_with_shared_states
