"""Horovod's average of integers: the exact mean, rounded toward zero. The library's is its floor.

The ranks sum halves(x) in place of x, which can't wrap, and give the sums to toward_zero. Both
take int64 arrays of any kind that has NumPy's operators. Unsigned types need neither.
"""

from typing import Any

_LOW = 2**32 - 1


def halves(values: Any) -> tuple[Any, Any]:
    """The signed high 32 bits, and the unsigned low ones."""
    return values >> 32, values & _LOW


def toward_zero(high_sum: Any, low_sum: Any, ranks: int) -> Any:
    """By long division, since the whole sum may need more than 64 bits."""
    high = high_sum + (low_sum >> 32)
    low = (high % ranks << 32) + (low_sum & _LOW)
    floor = (high // ranks << 32) + low // ranks
    return floor + ((floor < 0) & (low % ranks != 0))
