"""A replica's state as plain data and tensors, which torch.load reads with weights_only."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ... import _compression_state
from ..._arrays import Array
from ..._native import Error
from .exchange import Exchange, Result
from .replica import Replica

_VERSION = 1


def _shape(replica: Replica) -> dict[str, Any]:
    return {
        "every": replica.options.every,
        "count of fragments": len(replica.fragments),
        "count of weights": [run.outer.shape[1] for run in replica.runs],
        "shard": list(replica.weights.places().values()),
    }


def _array(tensor: torch.Tensor) -> Array:
    return np.copy(tensor.cpu().numpy())


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.copy())


def save(replica: Replica) -> dict[str, Any]:
    """An exchange that has failed is saved as one that has yet to start. Its step raises that."""
    pending, news = [], [fragment.has_news for fragment in replica.fragments]
    has_failed = False
    for number, exchange in enumerate(replica.pending, replica.progress.applied):
        try:
            result = None if has_failed else exchange.wait()
        except Error:
            result, has_failed = None, True
        if result is None:
            news[number % len(news)] |= exchange.had_news
        else:
            changes = [_tensor(change) for change in result.changes]
            pending.append((exchange.deadline, exchange.had_news, changes))
    coded = _compression_state.save(run.compression for run in replica.runs)
    state = {
        "version": _VERSION,
        "shape": _shape(replica),
        "progress": dataclasses.asdict(replica.progress),
        "has_history": replica.has_history,
        "news": news,
        "pending": pending,
        "outer": [_tensor(run.outer) for run in replica.runs],
        "local": [torch.from_numpy(run.local()) for run in replica.runs],
        "compression": [None if each is None else _tensor(each) for each in coded],
    }
    # torch.distributed.checkpoint keeps one rank's value for each key, and takes a tuple as it is.
    return {f"rank {replica.rank}": (state,)}


def load(replica: Replica, state_dict: Mapping[str, Any]) -> None:
    """Raises ValueError, and changes nothing, if the state doesn't fit."""
    match list(state_dict.values()):
        case [[{"version": version} as state]] if version == _VERSION:
            pass
        case _:
            raise ValueError("that is not a state_dict of DiLoCo's, or is a later release's")
    for name, own in _shape(replica).items():
        if state["shape"][name] != own:
            raise ValueError(
                f"the state's {name} is {state['shape'][name]}, but this rank's is {own}; "
                "load what the same shard of the same model saved, with the same options"
            )
    if replica.is_late:
        if state["has_history"] and replica.progress.steps == 0:
            raise Error("the job has begun without that state; load it on every replica")
        return
    replica.stop()
    vars(replica.progress).update(state["progress"])
    replica.has_history = state["has_history"]
    for fragment, has_news in zip(replica.fragments, state["news"], strict=True):
        fragment.has_news = has_news
    for deadline, had_news, changes in state["pending"]:
        result = Result(list(map(_array, changes)), is_anyone_training=True, has_newcomers=False)
        replica.pending.append(Exchange(deadline, had_news, result))
    for at, run in enumerate(replica.runs):
        run.outer[:] = _array(state["outer"][at])
        run.set_local(_array(state["local"][at]))
        coded = state["compression"][at]
        run.compression.load(None if coded is None else _array(coded))
