"""The momentum that a user has asked the compressor to apply."""

import numbers

from .._compression import Choice


def taken(choice: Choice, of_sgd: object) -> float:
    """If not 0, the push-pulls get it, and the optimizer must step without its own.

    of_sgd is the optimizer's momentum, or None unless it is SGD. The compressor can apply only a
    constant below 1, so an optimizer keeps any other.
    """
    if choice.takes_momentum and isinstance(of_sgd, numbers.Real) and float(of_sgd) < 1:
        return float(of_sgd)
    return 0.0


def stated(momentum: float | None) -> float:
    """For a call that can't see the optimizer, and so takes momentum as an argument."""
    if isinstance(momentum, int | float) and not 0 <= momentum < 1:
        raise ValueError(f"momentum is {momentum}; give at least 0, and less than 1")
    return 0.0 if momentum is None else momentum
