"""Adds up sparse tensors' entries so that nothing overflows or underflows on the way."""

import math

import torch

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex64,
    torch.complex64: torch.complex128,
}


def entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A copy of the indices and values to send, in the tensor's own type.

    Duplicates are merged, unless their sum is more than the type holds: the mean may still fit.
    """
    tensor = tensor.detach()
    indices, values = tensor._indices(), tensor._values()
    if not tensor.is_coalesced() and values.dtype != torch.bool:
        wide = _coalesced(indices, _widened(values), tensor.shape)
        merged = wide.values().to(values.dtype)
        if _is_float(values):
            fits = bool(_widened(merged).isfinite().all())
        else:
            fits = values.dtype != torch.int64 and bool((merged == wide.values()).all())
        if fits:
            return wide.indices(), merged
    return indices.clone(), values.clone()


def total(
    indices: torch.Tensor,
    values: torch.Tensor,
    shape: torch.Size,
    divisor: int = 1,
    *,
    toward_zero: bool = False,
) -> torch.Tensor:
    """The coalesced sum of the entries over divisor, rounded to their type once.

    Integers' quotients are exact, and round down unless toward_zero. Their sums wrap around.
    """
    wide = _widened(values)
    if divisor == 1:
        summed = _coalesced(indices, wide, shape)
        result = summed.values()
    elif _is_float(values):
        summed = _coalesced(indices, wide, shape)
        result = summed.values() / divisor
        if not result.isfinite().all():
            # float64 has no wider type. A power of two changes no bits but those of tiny terms.
            scale = 2.0 ** math.ceil(math.log2(len(values)))
            scaled = _coalesced(indices, wide / scale, shape).values() / divisor * scale
            result = torch.where(result.isfinite(), result, scaled)
    else:
        summed = _coalesced(indices, wide.div(divisor, rounding_mode="floor"), shape)
        rests = _coalesced(indices, wide.remainder(divisor), shape).values()
        result = summed.values() + rests.div(divisor, rounding_mode="floor")
        if toward_zero:
            result += (result < 0) & (rests.remainder(divisor) != 0)
    return torch.sparse_coo_tensor(
        summed.indices(), result.to(values.dtype), shape, is_coalesced=True, check_invariants=False
    )


def _is_float(values: torch.Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(_WIDER.get(values.dtype, values.dtype) if _is_float(values) else torch.int64)


def _coalesced(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    # The indices may come from other processes, and torch trusts those that it isn't told to check.
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
