"""Notices where a backward pass ends, for everything that averages gradients in it."""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch

# Below 0, so that a call that the program is waiting for overtakes gradients.
LEAST_URGENT = -(2**30)


class Listener(Protocol):
    @staticmethod
    def end_pass(reached: Sequence[Any]) -> None:
        """Called once for each pass, with all the listeners that it reached."""


class _Pass:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.listeners: dict[Listener, None] = {}
        self.watched_tasks: set[int] = set()
        self.gradients = 0


# Each thread has a pass, for the nested tasks that it runs. But one task's hooks run on a thread
# for each device, and its end on any of them.
_thread = threading.local()
_passes: "weakref.WeakSet[_Pass]" = weakref.WeakSet()
_lock = threading.Lock()


def _current_pass() -> _Pass:
    task = torch._C._current_graph_task_id()
    with _lock:
        for each in _passes:
            if task in each.watched_tasks:
                return each
        if not hasattr(_thread, "own"):
            _thread.own = _Pass()
            _passes.add(_thread.own)
        own: _Pass = _thread.own
        _watch_task(own)
        return own


def note_gradient(listener: Listener) -> int:
    """Called from a gradient's hook. Gives the gradient's priority.

    A gradient is complete when backward reaches its parameter's first use. So the later it comes,
    the sooner the next forward pass needs it, wherever the parameter was declared.
    """
    current = _current_pass()
    current.listeners[listener] = None
    current.gradients += 1
    return LEAST_URGENT + current.gradients


def forget(listener: Listener) -> None:
    """For a pass that an exception kept from ending."""
    with _lock:
        for each in _passes:
            each.listeners.pop(listener, None)


def forget_all() -> None:
    with _lock:
        for each in _passes:
            each.clear()


def _watch_task(current: _Pass) -> None:
    task = torch._C._current_graph_task_id()
    if task not in current.watched_tasks:
        current.watched_tasks.add(task)
        torch.autograd.Variable._execution_engine.queue_callback(partial(_end_task, current))


def _defer_to_outer_task(current: _Pass) -> bool:
    """Reentrant checkpoints run a backward of their own inside a node of the real one."""
    node = torch._C._current_autograd_node()
    following = [] if node is None else [each for each, _ in node.next_functions if each]

    def watch(_: object) -> None:
        for hook in hooks:
            hook.remove()
        _watch_task(current)

    hooks = [each.register_prehook(watch) for each in following]
    return bool(hooks)


def _end_task(current: _Pass) -> None:
    if _defer_to_outer_task(current):
        return
    listeners = list(current.listeners)
    current.clear()
    if listeners:
        listeners[0].end_pass(listeners)
