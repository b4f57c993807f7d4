"""Notices where a backward pass ends, for everything that averages gradients in it."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

import torch

# Below 0, so that a call that the program is waiting for overtakes gradients.
LEAST_URGENT = -(2**30)


class Listener(Protocol):
    @staticmethod
    def end_pass(reached: Sequence[Any]) -> None:
        """Called once for each pass, with all the listeners that it reached."""


class _Pass(threading.local):
    def __init__(self) -> None:
        self.listeners: dict[Listener, None] = {}
        self.watched_tasks: set[int] = set()
        self.gradients = 0


_pass = _Pass()


def note_gradient(listener: Listener) -> int:
    """Called from a gradient's hook. Gives the gradient's priority.

    A gradient is complete when backward reaches its parameter's first use. So the later it comes,
    the sooner the next forward pass needs it, wherever the parameter was declared.
    """
    _pass.listeners[listener] = None
    _watch_task()
    _pass.gradients += 1
    return LEAST_URGENT + _pass.gradients


def forget(listener: Listener) -> None:
    """For a pass that an exception kept from ending."""
    _pass.listeners.pop(listener, None)


def _watch_task() -> None:
    task = torch._C._current_graph_task_id()
    if task not in _pass.watched_tasks:
        _pass.watched_tasks.add(task)
        torch.autograd.Variable._execution_engine.queue_callback(_end_task)


def _defer_to_outer_task() -> bool:
    """Reentrant checkpoints run a backward of their own inside a node of the real one."""
    node = torch._C._current_autograd_node()
    following = [] if node is None else [each for each, _ in node.next_functions if each]

    def watch(_: object) -> None:
        for hook in hooks:
            hook.remove()
        _watch_task()

    hooks = [each.register_prehook(watch) for each in following]
    return bool(hooks)


def _end_task() -> None:
    if _defer_to_outer_task():
        return
    listeners = list(_pass.listeners)
    _pass.listeners.clear()
    _pass.watched_tasks.clear()
    _pass.gradients = 0
    if listeners:
        listeners[0].end_pass(listeners)
