"""DiLoCo's options, which every replica must give alike."""

import dataclasses
import math
import numbers

from ..._compression import describe

_FRAGMENTS = 4
_ROUND_OVER_DELAY = 2
_ALPHA = 0.5


def _whole(value: object, name: str, least: int, most: float = math.inf) -> int:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if number.is_integer() and least <= number <= most:
            return int(number)
    limits = f"{least} or more" if most == math.inf else f"from {least} to {most}"
    raise ValueError(f"{name} is {value!r}; give a whole number, {limits}")


def _real(value: object, name: str, below: float) -> float:
    if isinstance(value, numbers.Real) and 0 <= float(value) < below:
        return float(value)
    limits = "0 or more" if below == math.inf else f"from 0 to below {below:g}"
    raise ValueError(f"{name} is {value!r}; give a number, {limits}")


@dataclasses.dataclass(frozen=True)
class Options:
    every: int
    outer_lr: float
    outer_momentum: float
    fragments: int
    delay: int
    alpha: float
    compression: str


def choose(
    *,
    every: int,
    outer_lr: float,
    outer_momentum: float,
    streaming: bool,
    fragments: int | None,
    delay: int | None,
    alpha: float | None,
    compression: str | None,
) -> Options:
    """Fills in the defaults. Raises ValueError."""
    every = _whole(every, "every", 1)
    if streaming not in (True, False):
        raise ValueError(f"streaming is {streaming!r}; give True or False")
    if fragments is None:
        fragments = min(_FRAGMENTS, every) if streaming else 1
    if delay is None:
        delay = every // _ROUND_OVER_DELAY if streaming else 0
    fragments, delay = _whole(fragments, "fragments", 1, every), _whole(delay, "delay", 0, every)
    if not streaming and (fragments, delay) != (1, 0):
        raise ValueError("streaming=False means one fragment and no delay; leave one of them out")
    if alpha is None:
        alpha = _ALPHA if delay > 0 else 0
    compression = compression or "none"
    if not isinstance(compression, str):
        raise ValueError(f'compression is {compression!r}; give text such as "int8", or None')
    if describe(compression).unscaled:
        raise ValueError(f"{compression} loses the size of a change; leave out scaling=0")
    return Options(
        every,
        _real(outer_lr, "outer_lr", math.inf),
        _real(outer_momentum, "outer_momentum", 1),
        fragments,
        delay,
        _real(alpha, "alpha", 1),
        compression,
    )
