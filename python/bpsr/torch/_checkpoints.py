"""Keeps each parameter's compression state in the state_dict of the optimizer that steps it.

A resumed script loads its optimizer before bpsr has seen a gradient, and DDP's hook is never told
of the optimizer. So this extends every optimizer, and changes nothing where there is no state.
"""

import functools
import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._compression_state import GradientState, read, save

KEY = "bpsr_compression"

_states: Any = WeakIdKeyDictionary()
_claimed: weakref.WeakSet[GradientState] = weakref.WeakSet()
_loaded_plainly: weakref.WeakSet[GradientState] = weakref.WeakSet()
"""By an optimizer that doesn't own them, and may be about to be wrapped."""
_just_loaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def state_of(parameter: torch.Tensor) -> GradientState:
    state: GradientState | None = _states.get(parameter)
    if state is None:
        state = _states[parameter] = GradientState()
    return state


def claim(parameter: torch.Tensor) -> GradientState:
    """For a new owner of its gradient, which takes what was loaded, but not another owner's."""
    if (state := state_of(parameter)) in _claimed:
        earlier, state = state, GradientState()
        _states[parameter] = state
        if earlier in _loaded_plainly and not earlier.is_in_job:
            state.load(read([earlier])[0])
    _claimed.add(state)
    _loaded_plainly.discard(state)
    return state


def hand_over(master: torch.Tensor, parameter: torch.Tensor) -> None:
    """An optimizer steps master with the gradient of parameter."""
    if master in _states:
        _states[parameter] = _states.pop(master)


def free_the_unreachable() -> None:
    """An optimizer and its scheduler refer to each other, and so outlive their last use."""
    gc.collect()


def states_of(optimizer: Optimizer) -> list[GradientState]:
    """In the order of its parameters."""
    find = getattr(optimizer, "_state_of", state_of)
    return [find(parameter) for group in optimizer.param_groups for parameter in group["params"]]


def _may_have_states(optimizer: Optimizer) -> bool:
    """Unlike states_of it leaves no weak reference, with which torch can't swap a tensor."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return bool(_states) and (
        hasattr(optimizer, "_state_of") or any(parameter in _states for parameter in parameters)
    )


def as_dict(states: Sequence[GradientState]) -> dict[int, torch.Tensor]:
    numbered = enumerate(save(states))
    return {number: torch.from_numpy(saved) for number, saved in numbered if saved is not None}


def pack(numbered: dict[int, torch.Tensor]) -> dict[Any, Any]:
    """torch.distributed.checkpoint keeps only one rank's value for each key, and loads a tensor
    only into one of its size, while a state's size depends on which server has it. It takes a tuple
    as it is."""
    if not (numbered and dist.is_available() and dist.is_initialized()):
        return numbered
    return {f"rank {dist.get_rank()}": tuple(numbered.items())}


def unpack(state_dict: Mapping[str, Any]) -> dict[int, torch.Tensor]:
    saved = state_dict.get(KEY, {})
    return dict(next((each for key, each in saved.items() if isinstance(key, str)), saved))


def load_dict(states: Sequence[GradientState], saved: Mapping[int, torch.Tensor]) -> None:
    for number, state in enumerate(states):
        state.load(saved[number].cpu() if number in saved else None)


def _drop_if_unused(optimizer: Optimizer, *_: object) -> None:
    """A run that doesn't compress would carry the state into all its own checkpoints."""
    if optimizer in _just_loaded:
        _just_loaded.remove(optimizer)
        if not any(state.is_in_job for state in states_of(optimizer)):
            load_dict(states_of(optimizer), {})


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_drop_if_unused)


def extend_optimizers() -> None:
    plain_save, plain_load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(plain_save)
    def state_dict(self: Optimizer) -> dict[str, Any]:
        result = plain_save(self)
        if _may_have_states(self) and (saved := as_dict(states_of(self))):
            result[KEY] = pack(saved)
        return result

    @functools.wraps(plain_load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        plain_load(self, {key: value for key, value in state_dict.items() if key != KEY})
        if KEY in state_dict:
            _watch_steps()
            _just_loaded.add(self)
            if not hasattr(self, "_state_of"):
                _loaded_plainly.update(states_of(self))
        if KEY in state_dict or _may_have_states(self):
            load_dict(states_of(self), unpack(state_dict))

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
