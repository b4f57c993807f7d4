"""Keeps torch.compile out of the backend, whose state it would bake into a graph.

torch.compiler.disable would do, but it imports Dynamo, which takes seconds, and adds to every call.
"""

import types
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_frames: Any = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(
    _frames._FrameAction.SKIP, _frames._FrameAction.SKIP
)


def untraced(target: T) -> T:
    """Decorates a function, or a class for all its methods."""
    functions: Any = vars(target).values() if isinstance(target, type) else [target]
    for function in functions:
        if isinstance(function, types.FunctionType):
            # Dynamo meets a function in two ways: as a new frame, and as a call to inline.
            _frames.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
            function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return target
