"""Tells an optimizer's DiLoCo of each step, and of each that a GradScaler leaves out."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch._compile import _disable_dynamo
from torch.amp import GradScaler
from torch.optim import Optimizer

Callback = Callable[[], None]


class _Hooks:
    def __init__(self, optimizer: Optimizer, before: Callback, after: Callback) -> None:
        self.before, self.after, self.count = before, after, 0
        optimizer.register_step_pre_hook(self.on_start)
        optimizer.register_step_post_hook(self.on_end)

    @_disable_dynamo
    def on_start(self, *_: object) -> None:
        self.before()

    @_disable_dynamo
    def on_end(self, *_: object) -> None:
        self.count += 1
        self.after()


_hooks: weakref.WeakKeyDictionary[Optimizer, weakref.ref[_Hooks]] = weakref.WeakKeyDictionary()


def _hooks_of(optimizer: Optimizer) -> _Hooks | None:
    return _hooks[optimizer]() if optimizer in _hooks else None


@functools.cache
def _watch_scalers() -> None:
    """Replicas overflow at different steps. Uncounted, those would pull their schedules apart."""
    plain = GradScaler.step

    @functools.wraps(plain)
    def step(self: GradScaler, optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        hooks = _hooks_of(optimizer)
        count = hooks.count if hooks else 0
        result = plain(self, optimizer, *arguments, **options)
        if hooks and hooks.count == count:
            hooks.on_start()
            hooks.on_end()
        return result

    GradScaler.step = step  # type: ignore[method-assign]


def attach(optimizer: Optimizer, before: Callback, after: Callback) -> None:
    """They replace any that the optimizer had."""
    _watch_scalers()
    if (hooks := _hooks_of(optimizer)) is None:
        _hooks[optimizer] = weakref.ref(_Hooks(optimizer, before, after))
    else:
        hooks.before, hooks.after = before, after
