"""The form in which a tensor travels, so that factors and means lose nothing on the way."""

from typing import NamedTuple

import torch

from ..._frameworks import integer_means
from ..._native import Rule
from .._memory import Conversion

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_WIDER |= dict.fromkeys(_INTEGERS, torch.int64)


def scaled(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    if factor == 1:
        return tensor
    exact = tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
    return (exact * factor).to(tensor.dtype)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """For types whose range an ordinary factor can leave."""
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


class Form(NamedTuple):
    rule: Rule
    """What the library is asked for."""
    convert: Conversion | None
    restore: Conversion | None


def form_of(
    dtype: torch.dtype, rule: Rule, ranks: int, prescale: float, postscale: float, toward_zero: bool
) -> Form:
    """toward_zero: an average of integers is Horovod's, not the library's."""
    has_factors = prescale != 1 or postscale != 1
    if dtype in _INTEGERS and rule == Rule.AVG and toward_zero:
        return _integer_mean(dtype, ranks, prescale, postscale)
    if has_factors and dtype in _WIDER:
        return Form(
            rule,
            lambda tensor: scaled(widened(tensor), prescale),
            lambda total: scaled(total, postscale).to(dtype),
        )
    return Form(
        rule,
        None if prescale == 1 else lambda tensor: scaled(tensor, prescale),
        None if postscale == 1 else lambda total: scaled(total, postscale),
    )


def _integer_mean(dtype: torch.dtype, ranks: int, prescale: float, postscale: float) -> Form:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        values = scaled(tensor.long(), prescale)
        if dtype != torch.int64:
            return values
        # A pair in each element's place, whose sums are exact up to two million ranks.
        high, low = integer_means.halves(values)
        return torch.complex(high.double(), low.double())

    def restore(total: torch.Tensor) -> torch.Tensor:
        if dtype == torch.int64:
            high, low = total.real.long(), total.imag.long()
        else:
            high, low = integer_means.halves(total)
        if postscale != 1:
            return ((high.double() * 2**32 + low) * postscale / ranks).to(dtype)
        mean: torch.Tensor = integer_means.toward_zero(high, low, ranks)
        return mean.to(dtype)

    return Form(Rule.SUM, convert, restore)
