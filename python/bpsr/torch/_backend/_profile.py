"""What torch's profiler shows of the backend, beside the dispatcher's own events."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._C._autograd import _profiler_enabled
from torch.autograd.profiler import record_function

_NOTHING = contextlib.nullcontext()


def waiting(what: str) -> contextlib.AbstractContextManager[Any]:
    return record_function(f"bpsr:wait:{what}") if _profiler_enabled() else _NOTHING


def in_flight(what: str, end: Callable[[], torch.futures.Future[Any]]) -> None:
    """From now until the future that end gives is done."""
    if _profiler_enabled():
        with record_function(f"bpsr:{what}") as event:
            event._call_end_callbacks_on_future(end())
