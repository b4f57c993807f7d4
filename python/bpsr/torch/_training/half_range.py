"""Compression.fp16 without float16's narrow range.

The ranks first agree on a power of two that brings their largest value near the top of the range.
That changes no bits of the values that a plain cast would have kept whole.
"""

from collections.abc import Callable

import torch

from ..._job import Group, Handle
from ..._native import MOST_URGENT, Rule
from . import chain, collectives
from .chain import Stages
from .compression import Compressor, Float16

_TOP_EXPONENT = 15
# The scale itself must fit the type that it is applied in.
_MOST_SHIFT = {torch.float32: 126, torch.float64: 1022}


def applies(compression: Compressor, dtype: torch.dtype, rule: Rule) -> bool:
    is_wider = dtype in (torch.bfloat16, torch.float32, torch.float64)
    return isinstance(compression, Float16) and is_wider and rule != Rule.PROD


def combine(
    group: Group,
    tensor: torch.Tensor,
    rule: Rule,
    name: str | None,
    move: Callable[[torch.Tensor, str], Handle[torch.Tensor]],
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> Handle[torch.Tensor]:
    """move combines a float16 tensor, which it may overwrite, under a name. This copies tensor."""
    dtype, wide = tensor.dtype, torch.promote_types(tensor.dtype, torch.float32)
    with collectives.checking(group, name):
        own, postscale = tensor.detach().to(wide) * float(prescale), float(postscale)
        peak = own.abs().nan_to_num_(0, 0).amax() if own.numel() else own.new_zeros(())

    def stages(own: torch.Tensor) -> Stages[torch.Tensor]:
        with chain.turn((group, name or None, "float16")) as earlier_calls:
            top = yield collectives.push_pull(group, peak, Rule.MAX, name, priority=MOST_URGENT)
            yield earlier_calls
            growth = (group.size - 1).bit_length() if rule == Rule.SUM else 0
            shift = _TOP_EXPONENT - growth - torch.frexp(top).exponent
            scale = torch.exp2(shift.clamp(-_MOST_SHIFT[wide], _MOST_SHIFT[wide]).to(wide))
            data = move(own.mul_(scale).half(), f"{name or 'an unnamed call'} [float16]")
        del own
        total: torch.Tensor = yield data
        return total.to(wide).div_(scale).mul_(postscale).to(dtype)

    return chain.start(stages(own))
