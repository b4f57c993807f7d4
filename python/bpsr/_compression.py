"""What a choice of compressor asks of a binding, whatever its framework.

The compressors that keep little of each gradient train well only if momentum is applied before
them. A binding therefore gives the optimizer's momentum to each gradient's push-pull, and makes
the optimizer's own step without any. Where it can't, it warns.
"""

import dataclasses
import math
import numbers
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, TypedDict

from . import _current

Params = Mapping[str, Any] | str | None
"""BytePS's compression_params, text as in bpsr-compression(7), or None for BPSR_COMPRESSION."""

_COARSE = ("onebit", "topk", "randomk")
_WITH_K = ("topk", "randomk", "dithering")
_METHODS = ("none", "fp16", "bf16", "int8", "onebit", *_WITH_K)
_ALIASES = {"": "none", "off": "none", "1bit": "onebit", "float16": "fp16", "bfloat16": "bf16"}
_UNSCALED = re.compile(r"scaling=(0|off|n|f)")
_KEYS = ("compressor", "k", "scaling", "seed", "partition", "normalize", "ef", "momentum", "fp16")
_OTHER_SPELLINGS = {
    "compressor_type": "compressor",
    "compressor_k": "k",
    "compressor_onebit_scaling": "scaling",
    "dithering_partition": "partition",
    "dithering_normalize": "normalize",
    "ef_type": "ef",
    "error_feedback_type": "ef",
    "momentum_type": "momentum",
}


class MomentumWarning(UserWarning):
    """Momentum is applied after a compressor that loses accuracy unless it comes before."""

    __module__ = "bpsr"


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

    move_momentum: bool | None = None
    """None: if the method needs it."""

    @property
    def _plain_text(self) -> str:
        text = _default_text() if self.text is None else self.text
        return re.sub(r"""[-_\s"']""", "", text).lower()

    @property
    def method(self) -> str:
        """Reads the name as the library does."""
        name = re.split("[:=,;]", self._plain_text)[0]
        return _ALIASES.get(name, name)

    @property
    def compresses(self) -> bool:
        return self.method != "none"

    @property
    def needs_momentum_moved(self) -> bool:
        return self.method in _COARSE

    @property
    def moves_momentum(self) -> bool:
        """Whether to take momentum out of the optimizer and give it to the push-pulls."""
        if self.move_momentum is not None:
            return self.move_momentum
        # Bare signs have no size, so moving momentum would shrink the steps.
        return self.needs_momentum_moved and not _UNSCALED.search(self._plain_text)

    @property
    def has_effect(self) -> bool:
        return self.compresses or self.moves_momentum

    def warn_of_momentum(self, optimizer: str, remedy: str | None = None) -> None:
        """For an optimizer that has kept its momentum. Silent if the method can bear that."""
        if not self.needs_momentum_moved:
            return
        if remedy is None and not self.moves_momentum:
            remedy = 'give "momentum": "nesterov" in compression_params'
        warnings.warn(
            f"{optimizer} applies momentum after {self.method} compression, which costs accuracy; "
            f"{remedy or 'use SGD, whose momentum bpsr applies before compressing'}, or compress "
            "with int8 or bf16",
            MomentumWarning,
            stacklevel=2,
        )


def decay_without_momentum(weight_decay: float, momentum: float) -> float:
    """For SGD, whose momentum would have multiplied the decay too."""
    return weight_decay / (1 - momentum)


def _default_text() -> str:
    job = _current.peek()
    given = {} if job is None else job.settings
    return given.get("BPSR_COMPRESSION", os.environ.get("BPSR_COMPRESSION", ""))


def _refusal(key: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"compression_params has {key!r}: {value!r}; give {wanted}")


def _word(value: object) -> str:
    """byteps_declare_tensor's values are all text, and scripts pass "" for what is not set."""
    return "" if value is None else str(value).strip().lower()


def _switch(given: Mapping[str, Any], key: str, on: str = "true") -> bool | None:
    if key not in given:
        return None
    if _word(given[key]) in (on, "true", "1"):
        return True
    if _word(given[key]) in ("", "none", "false", "0"):
        return False
    raise _refusal(key, given[key], "True or False" if on == "true" else f"{on!r} or None")


def _number(given: Mapping[str, Any], key: str, wanted: str) -> float:
    value = given.get(key)
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        try:
            if 0 <= float(value) < math.inf:
                return float(value)
        except ValueError:
            pass
    raise _refusal(key, value, wanted)


def _either(given: Mapping[str, Any], key: str, default: str, other: str) -> list[str]:
    if _word(given.get(key)) in ("", "0", default):
        return []
    if _word(given[key]) in ("1", other):
        return [f"{key}={other}"]
    raise _refusal(key, given[key], f"{default!r} or {other!r}")


def _text(given: Mapping[str, Any], method: str) -> str:
    """Keys that the method has no use for are ignored, since BytePS's scripts pass them all."""
    parts, feedback = [method], _switch(given, "ef", "vanilla")
    if method in _WITH_K:
        wanted = "a number of levels" if method == "dithering" else "a fraction or a count"
        parts = [f"{method}:{_number(given, 'k', wanted):.15g}"]
    if method == "onebit" and not _switch(given, "scaling"):
        parts.append("scaling=0")
        feedback = bool(feedback)  # Without it, this is BytePS's majority vote.
    if method == "dithering":
        parts += _either(given, "partition", "linear", "natural")
        parts += _either(given, "normalize", "max", "l2")
    if method in ("randomk", "dithering") and _word(given.get("seed")):
        if not _word(given["seed"]).isdecimal():
            raise _refusal("seed", given["seed"], "a whole number from 0")
        parts.append(f"seed={int(given['seed']) % 2**32}")
    if feedback is not None and method != "none":
        parts.append(f"ef={feedback:d}")
    return ",".join(parts)


def choose(params: Params) -> Choice:
    """Raises ValueError for bad parameters.

    Text's options are left to the library, which refuses the first push-pull if they are bad.
    """
    if params is None or isinstance(params, str):
        choice = Choice(params or None)
        if params and choice.method not in _METHODS:
            raise _refusal("compressor", params, f"one of {', '.join(_METHODS)}")
        return choice
    if not isinstance(params, Mapping):
        raise ValueError(
            f"compression_params is {params!r}; give text such as 'topk:0.01', or a dict"
        )
    short = {str(key).removeprefix("byteps_"): value for key, value in params.items()}
    given = {_OTHER_SPELLINGS.get(key, key): value for key, value in short.items()}
    if unknown := sorted(set(given) - set(_KEYS)):
        raise ValueError(f"compression_params has {unknown[0]!r}; its keys are {', '.join(_KEYS)}")
    method = _word(given.get("compressor")) or ("fp16" if _switch(given, "fp16") else "")
    if method and method not in _METHODS:
        raise _refusal("compressor", given["compressor"], f"one of {', '.join(_METHODS)}")
    return Choice(_text(given, method) if method else None, _switch(given, "momentum", "nesterov"))


def declared(keywords: Mapping[str, Any]) -> Coding:
    """For byteps_declare_tensor, which has no optimizer, and so is told the momentum."""
    given = {key.removeprefix("byteps_"): value for key, value in keywords.items()}
    momentum = _number(given, "momentum_mu", "a number") if "momentum_mu" in given else 0.0
    choice = choose({key: value for key, value in given.items() if key != "momentum_mu"})
    return Coding(compression=choice.text, momentum=momentum if choice.moves_momentum else 0.0)
