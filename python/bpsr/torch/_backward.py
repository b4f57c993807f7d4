"""The backward pass that the calling thread is in."""

from collections.abc import Callable

import torch


def is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_success(callback: Callable[[], None]) -> None:
    """Runs it once the pass has ended without an exception, and DDP has done its work."""
    engine = torch.autograd.Variable._execution_engine
    # In two steps, to come after DDP's own callbacks, which may have yet to be queued.
    engine.queue_callback(lambda: engine.queue_callback(callback))
