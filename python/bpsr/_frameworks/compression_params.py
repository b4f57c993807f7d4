"""Reads a choice of compressor, as text or as BytePS's dict, and refuses a bad one at once."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from .._compression import Choice, Coding, describe

Params = Mapping[str, Any] | str | None
"""BytePS's compression_params, text as in bpsr-compression(7), or None for BPSR_COMPRESSION."""

_WITH_K = ("topk", "randomk", "dithering")
_METHODS = ("none", "fp16", "bf16", "int8", "onebit", *_WITH_K)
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
        _number(given, "k", wanted)
        # As it was written, since the library refuses 1.0, which may be a share or a count.
        parts = [f"{method}:{_word(given['k'])}"]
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
    """Raises ValueError for bad parameters."""
    choice = _read(params)
    if choice.text is not None:
        describe(choice.text)
    return choice


def _read(params: Params) -> Choice:
    if params is None or isinstance(params, str):
        return Choice(params or None)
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
    takes_momentum = bool(_switch(given, "momentum", "nesterov"))
    return Choice(_text(given, method) if method else None, takes_momentum)


def declared(keywords: Mapping[str, Any]) -> Coding:
    """For byteps_declare_tensor, which has no optimizer, and so is told the momentum."""
    given = {key.removeprefix("byteps_"): value for key, value in keywords.items()}
    momentum = _number(given, "momentum_mu", "a number") if "momentum_mu" in given else 0.0
    if momentum >= 1:
        raise _refusal("momentum_mu", given["momentum_mu"], "a number below 1")
    choice = choose({key: value for key, value in given.items() if key != "momentum_mu"})
    return Coding(compression=choice.text, momentum=momentum if choice.takes_momentum else 0.0)
