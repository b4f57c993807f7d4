"""Narrower types for tensors on their way."""

from typing import Any, Protocol

import torch

from ..._frameworks.casts import Cast, Unchanged


class Compressor(Protocol):
    """What a compression argument needs. The ranks' compressed tensors are summed as they are."""

    __module__: str = "byteps.torch.compression"

    def compress(self, tensor: torch.Tensor, /) -> tuple[torch.Tensor, Any]: ...

    def decompress(self, tensor: torch.Tensor, ctx: Any, /) -> torch.Tensor: ...


# Not lambdas, since a model's pickle holds its compressor.
def _is_floating(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype)


class Float16(Cast):
    """The calls know it by its class, and scale what they cast."""


class Compression:
    """fp16 and bf16 cast floating-point tensors, and leave others alone."""

    __module__ = "byteps.torch.compression"

    none: Compressor = Unchanged()
    fp16: Compressor = Float16(torch.float16, _is_floating, _cast)
    bf16: Compressor = Cast(torch.bfloat16, _is_floating, _cast)
