"""The compressor's state of an optimizer's gradients, by keys that last from run to run."""

from collections.abc import Mapping, Sequence

import numpy as np

from .. import _compression_state
from .._arrays import Array
from .._compression_state import GradientState, Saved
from .._objects import allgather_state, broadcast_state
from .basics import current_job


class State:
    """One gradient's."""

    def __init__(self) -> None:
        self.held = GradientState()
        self.is_empty = True
        self.is_loaded = False
        """Since its last push-pull. The other ranks may not have loaded theirs."""

    def load(self, saved: Saved | None, is_own: bool = False) -> None:
        self.held.load(saved, is_own)
        self.is_empty, self.is_loaded = saved is None, True

    def prepare(self, name: str, is_coded: bool) -> None:
        """Before each push-pull."""
        if is_coded:
            self.held.attach(current_job().world, name)
            self.is_empty = False
        elif self.is_loaded:  # Or a run that doesn't compress would save it again and again.
            self.load(None)
        self.is_loaded = False


class States:
    def __init__(self) -> None:
        self._by_key: dict[str, State] = {}

    def of(self, key: object) -> State:
        if (state := self._by_key.get(str(key))) is None:
            state = self._by_key[str(key)] = State()
        return state

    @property
    def is_empty(self) -> bool:
        return all(state.is_empty for state in self._by_key.values())

    def save(self) -> dict[str, Array]:
        """This rank's, as arrays of bytes. It waits for no other rank."""
        saved = _compression_state.save(state.held for state in self._by_key.values())
        pairs = zip(self._by_key, saved, strict=True)
        return {key: each for key, each in pairs if each is not None}

    def load(self, saved: Mapping[str, Array] | None) -> None:
        """Replaces all. A gradient that saved lacks starts afresh."""
        arrays = {key: np.asarray(each) for key, each in (saved or {}).items()}
        for key, array in arrays.items():
            if array.dtype != np.uint8 or array.ndim != 1:
                raise ValueError(
                    f"the state's {key!r} is {array.dtype} of shape {array.shape}; give the arrays "
                    "of bytes that were saved"
                )
        for key in self._by_key.keys() | arrays.keys():
            self.of(key).load(arrays.get(key))


def share_loads(states: Sequence[State | None], name: str | None) -> None:
    """Every rank calls it. Where only some have loaded a state, the rest follow the first."""
    rank = current_job().rank
    loaded = np.array(allgather_state([bool(s and s.is_loaded) for s in states], name=name))
    for state, by_rank in zip(states, loaded.T, strict=True):
        if by_rank.any() and not by_rank.all():
            own = _compression_state.read([state.held], rank)[0] if state else None
            leaders = broadcast_state(own, int(by_rank.argmax()), name=name)
            if state and not by_rank[rank]:
                state.load(_compression_state.following(own, leaders), is_own=True)
