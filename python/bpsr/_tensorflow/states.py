# mypy: allow-subclassing-any
"""The compressor's state, as tf.train.Checkpoint saves it."""

import collections
import io
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from .._arrays import Array
from .._compression import Choice
from .._frameworks.states import State, States
from . import host

CHILD = "bpsr_compression"


class _Checkpointed(tf.__internal__.tracking.Trackable):
    """Saves what the subclass's save gives, as one string."""

    def _serialize_to_tensors(self) -> dict[str, Any]:
        def packed() -> bytes:
            np.savez(file := io.BytesIO(), **self.save())
            return file.getvalue()

        return {"bytes": tf.ensure_shape(tf.py_function(packed, [], tf.string), [])}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> Any:
        def unpack(packed: Any) -> None:
            self.load(np.load(io.BytesIO(packed.numpy())))

        return tf.py_function(unpack, [restored_tensors["bytes"]], [])

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """For a checkpoint that is written while training goes on."""
        copy = object_map.setdefault(self, OwnedStates())
        tf.py_function(lambda: copy.load(self.save()), [], [])


class OwnedStates(States, _Checkpointed):
    """Those of an optimizer, or of a variable whose gradients tapes exchange."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: collections.Counter[object] = collections.Counter()

    def for_call(self, key: object) -> State:
        """A Session runs its calls at once, so there each has a state of its own."""
        if not host.in_session_graph():
            return self.of(key)
        self._calls[key] += 1
        return self.of(f"{key}.{self._calls[key]}")


_of_variables: dict[int, OwnedStates] = {}


def of_variable(variable: Any) -> OwnedStates:
    """For tapes, which last only a step. They end with the variable."""
    variable = getattr(variable, "_value", variable)  # A Keras variable stands for this one.
    if id(variable) not in _of_variables:
        _of_variables[id(variable)] = OwnedStates()
        weakref.finalize(variable, _of_variables.pop, id(variable)).atexit = False
    return _of_variables[id(variable)]


class CompressionState(_Checkpointed):
    """What the compressor holds for the gradients of these variables that tapes exchange.

    Give it to a tf.train.Checkpoint, or call save and load.
    """

    __module__ = "byteps.tensorflow"

    def __init__(self, variables: Iterable[Any]) -> None:
        self._states = list(map(of_variable, tf.nest.flatten(variables)))

    def save(self) -> dict[str, Array]:
        """This rank's, as arrays of bytes. It waits for no other rank."""
        numbered = enumerate(self._states)
        return {f"{n}/{key}": each for n, states in numbered for key, each in states.save().items()}

    def load(self, saved: Mapping[str, Array] | None) -> None:
        """Replaces the state. None resets it."""
        parts: dict[str, dict[str, Array]] = {str(n): {} for n in range(len(self._states))}
        for path, each in (saved or {}).items():
            number, _, key = path.partition("/")
            if number not in parts:
                raise ValueError(
                    f"the state has {path!r}, but this one is for {len(parts)} variables; give "
                    "CompressionState those that it was saved with"
                )
            parts[number][key] = each
        for states, part in zip(self._states, parts.values(), strict=True):
            states.load(part)


class CheckpointsStates:
    """Comes before an optimizer's own class. With no state, its checkpoints stay the same."""

    bpsr_compression: OwnedStates
    _bpsr_choice: Choice

    def _trackable_children(self, save_type: str = "checkpoint", **options: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **options))  # type: ignore[misc]
        # A graph that saves is built before there is any state.
        will_have = not tf.executing_eagerly() and self._bpsr_choice.has_effect
        if save_type == "checkpoint" and (will_have or not self.bpsr_compression.is_empty):
            children[CHILD] = self.bpsr_compression
        return children

    def _lookup_dependency(self, name: str, *more: Any, **options: Any) -> Any:
        if name == CHILD:
            return self.bpsr_compression
        return super()._lookup_dependency(name, *more, **options)  # type: ignore[misc]

    @property
    def _update_uid(self) -> Any:
        return vars(self)["_self_update_uid"]

    @_update_uid.setter
    def _update_uid(self, uid: int) -> None:
        """Set as a restoring begins, and the only sign of one whose checkpoint has no state."""
        vars(self)["_self_update_uid"] = uid
        self.bpsr_compression.load(None)
