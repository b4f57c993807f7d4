"""Finds the loss scale of the backward pass that is running, so that residuals can follow it."""

import functools
from typing import Any, Protocol

import torch
from torch._compile import _disable_dynamo
from torch.amp import GradScaler

from . import _backward


class Scaler(Protocol):
    def get_scale(self) -> float: ...


class _Pass:
    """A backward pass that began at a scaled loss."""

    running: "_Pass | None" = None

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = scaler

    @functools.cached_property
    def scale(self) -> float:
        """Only on demand, since it waits for the GPU."""
        return self._scaler.get_scale()

    def begin(self, _: object) -> None:
        _Pass.running = self
        _backward.after_success(self._end)

    def _end(self) -> None:
        _Pass.running = None


def current(given: Scaler | None) -> float:
    """In a backward pass. given is the scaler that the user has named, if any."""
    running = _Pass.running
    if running is not None and given in (None, running._scaler):
        return running.scale
    return 1.0 if given is None else given.get_scale()


@_disable_dynamo
def _watch(scaler: GradScaler, scaled: object) -> None:
    for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
        if isinstance(loss, torch.Tensor) and loss.grad_fn is not None:
            loss.grad_fn.register_prehook(_Pass(scaler).begin)


def watch_scalers() -> None:
    """torch has no hook for this, and a script doesn't tell DDP of its scaler."""
    plain = GradScaler.scale

    @functools.wraps(plain)
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = plain(self, outputs)
        if self.is_enabled():
            _watch(self, scaled)
        return scaled

    GradScaler.scale = scale  # type: ignore[method-assign]
