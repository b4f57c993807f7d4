"""An optimizer of float32 copies of a half-precision model's parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from ..._compression_state import GradientState
from ..._frameworks.compression_params import Params, choose
from .. import _checkpoints, _momentum
from . import optimizer as plain
from .asynchronous import is_job_asynchronous
from .compression import Compression, Compressor
from .distributed import Distributed, NamedParameters, convert
from .exchange import Recipe


class _MasterWeights(Distributed):
    fp16_params: list[torch.Tensor]
    fp32_params: list[torch.Tensor]
    loss_scale: float
    _copied_at = 0

    def _pairs(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        return zip(self.fp16_params, self.fp32_params, strict=True)

    def _parameters_to_average(self) -> list[torch.Tensor]:
        return self.fp16_params

    def _state_of(self, parameter: torch.Tensor) -> GradientState:
        halves = (half for half, master in self._pairs() if master is parameter)
        return super()._state_of(next(halves, parameter))

    def synchronize(self) -> None:
        super().synchronize()
        # Only once for each exchange, or step would undo the clipping of the masters' gradients.
        if self._copied_at != self._reducer.exchanges:
            self._copied_at = self._reducer.exchanges
            for half, master in self._pairs():
                gradient = None if half.grad is None else half.grad.to(master.dtype)
                master.grad = None if gradient is None else gradient / self.loss_scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for half in self.fp16_params:
            if half.grad is not None:
                half.grad = None if set_to_none else half.grad.detach().zero_()

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        loss = super().step(closure, **options)
        with torch.no_grad():
            for half, master in self._pairs():
                half.copy_(master)
        return loss


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    half: bool = False,
    model: torch.nn.Module | None = None,
    fp16_params: Iterable[torch.Tensor] | None = None,
    fp32_params: Iterable[torch.Tensor] | None = None,
    loss_scale: float = 1024,
    *,
    compression_params: Params = None,
) -> Distributed:
    """With half, the optimizer holds fp32_params and the loss is multiplied by loss_scale.

    The gradients of fp16_params are averaged and unscaled, and step writes the new weights to both.
    """
    passes = backward_passes_per_step
    if not half:
        return plain.DistributedOptimizer(
            optimizer, named_parameters, compression, passes, compression_params=compression_params
        )
    if is_job_asynchronous():
        raise ValueError("half=True trains only synchronously; unset BYTEPS_ENABLE_ASYNC")
    halves, masters = list(fp16_params or ()), list(fp32_params or ())
    if not halves or [each.shape for each in halves] != [each.shape for each in masters]:
        raise ValueError("half=True needs fp16_params and fp32_params, with equal shapes in turn")
    attributes: dict[str, Any] = dict(
        fp16_params=halves, fp32_params=masters, loss_scale=loss_scale
    )
    recipe = Recipe(compression, choice=choose(compression_params))
    for each, master in zip(halves, masters, strict=True):
        _momentum.pair(each, master)
        _checkpoints.hand_over(master, each)
    return convert(optimizer, _MasterWeights, named_parameters, recipe, passes, **attributes)
