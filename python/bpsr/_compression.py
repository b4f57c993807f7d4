"""What a choice of compressor asks of a binding, whatever its framework."""

import ctypes
import dataclasses
import functools
from typing import Any, TypedDict

from . import _current, _native


@functools.lru_cache
def describe(text: str) -> _native.CompressionInfo:
    """As the library reads it. Raises ValueError for a bad compressor."""
    info = _native.CompressionInfo(struct_size=ctypes.sizeof(_native.CompressionInfo))
    if (status := _native.call["describe_compression"](_native.encode(text), info)) != 0:
        raise ValueError(str(_native.last_error(status)))
    return info


class Coding(TypedDict, total=False):
    """The keywords of a gradient's push-pull that concern compression."""

    compression: str | None
    momentum: float
    learning_rate: float
    loss_scale: float


@dataclasses.dataclass(frozen=True)
class Choice:
    """Its properties depend on the job's settings, so read them after joining."""

    text: str | None = None
    """For push_pull's compression. None leaves a gradient to BPSR_COMPRESSION."""

    takes_momentum: bool = False
    """The user has asked for SGD's momentum to be applied before compression, in its place."""

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """Release 0.1's pickles call takes_momentum move_momentum."""
        takes_momentum = bool(saved.get("takes_momentum", saved.get("move_momentum")))
        vars(self).update(text=saved["text"], takes_momentum=takes_momentum)

    @property
    def _info(self) -> _native.CompressionInfo:
        return describe(_current.setting("BPSR_COMPRESSION") if self.text is None else self.text)

    @property
    def method(self) -> str:
        return str(self._info.method.decode())

    @property
    def compresses(self) -> bool:
        return self.method != "none"

    @property
    def keeps_residuals(self) -> bool:
        return bool(self._info.feedback)

    @property
    def gives_signs(self) -> bool:
        """Whether results have the size 1, whatever the gradients'."""
        return bool(self._info.unscaled)

    @property
    def has_effect(self) -> bool:
        return self.compresses or self.takes_momentum


def decay_without_momentum(weight_decay: float, momentum: float) -> float:
    """For SGD, whose momentum would have multiplied the decay too."""
    return weight_decay / (1 - momentum)
