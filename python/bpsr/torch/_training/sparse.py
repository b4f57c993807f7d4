"""Sums and averages of sparse tensors."""

import torch

from ... import _overlap
from ..._job import Group, Handle
from ..._native import Rule
from ..._regions import Region
from .. import _sparse_sums
from .._memory import region_of
from . import chain
from .chain import Stages
from .collectives import allgather, checking, part_name, require_tensor
from .scaling import scaled, widened


def empty(
    shape: tuple[int, ...], dimensions: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    indices = torch.empty(dimensions, 0, dtype=torch.int64)
    values = torch.empty(0, *shape[dimensions:], dtype=dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).to(device)


def from_dense(dense: torch.Tensor, touched: torch.Tensor) -> torch.Tensor:
    """With an entry where touched is true, and wherever else compression has put a value."""
    kept = touched | (dense != 0).unsqueeze(-1).flatten(touched.dim()).any(-1)
    return torch.sparse_coo_tensor(
        kept.nonzero().t(), dense[kept], dense.shape, is_coalesced=True, check_invariants=False
    )


def _check(tensor: torch.Tensor, rule: Rule) -> None:
    require_tensor(tensor)
    if not tensor.is_sparse or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError("give a sparse COO tensor in host memory or on a GPU, or use allreduce")
    if rule not in (Rule.SUM, Rule.AVG):
        raise ValueError("sparse tensors take only op=Sum or op=Average; use to_dense()")
    # torch.distributed replaces a sparse tensor's memory, and so claims the tensor itself.
    is_written = _overlap.is_being_written
    if is_written(Region(tensor._cdata, 1)) or is_written(region_of(tensor._values())):
        raise ValueError("a call in flight writes the sparse tensor; wait for that one first")


def allreduce(
    group: Group,
    tensor: torch.Tensor,
    rule: Rule,
    name: str | None,
    priority: int = 0,
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> Handle[torch.Tensor]:
    """Gathers indices and values, so the result holds every entry that some rank had."""
    index_name, value_name = (part_name(name, part) for part in ("indices", "values"))
    with checking(group, index_name), checking(group, value_name):
        _check(tensor, rule)
        own, postscale = tensor.detach(), float(postscale)
        if prescale != 1 or postscale != 1:
            own = scaled(widened(own), float(prescale))
        indices, values = _sparse_sums.entries(own)
    parts = [
        allgather(group, indices.t(), index_name, priority),
        allgather(group, values, value_name, priority),
    ]
    shape, dtype, divisor = tensor.shape, tensor.dtype, group.size if rule == Rule.AVG else 1

    def stages() -> Stages[torch.Tensor]:
        (indices, _), (values, _) = yield from chain.all_of(parts)
        total = _sparse_sums.total(indices.t(), values, shape, divisor, toward_zero=True)
        return scaled(total, postscale).to(dtype)

    return chain.start(stages())
