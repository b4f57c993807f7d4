"""Puts bpsr in the place of whichever backend a program asks for."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from . import NAME, _default_hook


def _on_bpsr(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        # A fake group is for tracing, and has no peers to meet.
        if bound.arguments.get("backend") != "fake":
            bound.arguments["backend"] = NAME
        return function(*bound.args, **bound.kwargs)

    return replacement


def take_over() -> None:
    _default_hook.install()
    # The second is behind new_group, new_subgroups and device meshes alike.
    for name in ("init_process_group", "_new_process_group_helper"):
        replacement = _on_bpsr(getattr(distributed_c10d, name))
        for module in (distributed_c10d, dist):
            if hasattr(module, name):
                setattr(module, name, replacement)
