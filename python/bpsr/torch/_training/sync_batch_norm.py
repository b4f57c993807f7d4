"""Batch normalization by the statistics of all ranks' batches."""

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ..._frameworks.reduce_ops import Sum
from .basics import size
from .blocking import allreduce


def _statistics(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Each channel's mean and variance, and its number of values, over all ranks."""
    dimensions, count = [0, *range(2, batch.dim())], batch.numel() // batch.size(1)
    if count:
        variance, mean = torch.var_mean(batch, dimensions, correction=0)
    else:
        variance = mean = batch.sum(dimensions)
    # In float64, since the variance is then a difference of squares that may be close.
    mean, variance = mean.double(), variance.double()
    sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * count
    counts, total, squares = allreduce(sums, op=Sum)
    if (count := int(counts.detach()[0])) < 2:
        raise ValueError("training needs more than one value for each channel; use larger batches")
    mean = total / count
    return mean.to(batch.dtype), (squares / count - mean**2).clamp(min=0).to(batch.dtype), count


class SyncBatchNorm(_BatchNorm):
    """Stands in for BatchNorm1d, 2d or 3d. The ranks' batches may differ in size."""

    __module__ = "byteps.torch"

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.size(1) != self.num_features:
            raise ValueError(
                f"the input's shape is {tuple(input.shape)}; give (batch, {self.num_features}, ...)"
            )

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        # A batch's variance may be too large for a half type, while the running one is not.
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            wide = torch.promote_types(running.dtype, latest.dtype)
            running.copy_(running.to(wide).lerp(latest.to(wide), weight))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        batch = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = _statistics(batch)
        if self.track_running_stats:
            self._track(mean.detach(), variance.detach() * (count / (count - 1)))
        by_channel = (-1, *[1] * (input.dim() - 2))
        output = (batch - mean.view(by_channel)) * (variance + self.eps).rsqrt().view(by_channel)
        if self.weight is not None:
            output = output * self.weight.view(by_channel)
        if self.bias is not None:
            output = output + self.bias.view(by_channel)
        return output.to(input.dtype)
