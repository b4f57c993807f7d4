"""Runs an action just before a parameter is next used, wherever that is.

A guarded parameter's class is swapped for a subclass that sees every torch call on it. Module
hooks alone would miss tied weights, attention's output projection, checkpoints and logging.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_DESCRIPTIONS = frozenset(
    {"shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "is_sparse"}
    | {"is_cuda", "is_cpu", "is_meta", "size", "dim", "numel", "stride", "element_size"}
    | {"is_floating_point", "is_complex", "is_contiguous", "__len__", "__hash__"}
)
_GRADIENT = frozenset({"grad", "_grad"})
# Older versions of torch can't undo it.
_CAN_SEAL = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")
_UNSEEN_USE = (
    "CrossBarrier has yet to update this parameter, and can't see this use of it; pass "
    "parameter.clone() or parameter.data, or call the optimizer's synchronize() first"
)


class _Guard(NamedTuple):
    parameter: torch.Tensor
    plain_class: type[torch.Tensor]
    action: Callable[[torch.Tensor], None]
    of_gradient: bool


# By id, since a tensor's attributes would be pickled with it.
_guards: dict[int, _Guard] = {}
_sealed: dict[int, torch.UntypedStorage] = {}


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def trigger(parameter: torch.Tensor, of_gradient: bool = False) -> None:
    guard = _guards.get(id(parameter))
    if guard is not None and guard.of_gradient == of_gradient:
        guard.action(parameter)


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    """Of its storage: tensors, and references in Python."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _holders_without_alias() -> tuple[int, int]:
    return _holders(torch.empty(1, device="cpu"))


def has_alias(parameter: torch.Tensor) -> bool:
    """Whether its memory can be reached past its guard. Asking is not a use of it."""
    with torch._C.DisableTorchFunctionSubclass():
        # A wrapper's memory is that of the tensors within it.
        is_wrapper = parameter._python_dispatch  # type: ignore[attr-defined]
        if is_wrapper or parameter.layout != torch.strided:
            return True
        # Memory that torch can't resize belongs to an array, a file or other processes.
        if not parameter.untyped_storage().resizable():
            return True
        return _holders(parameter) != _holders_without_alias()


def seal(parameter: torch.Tensor) -> None:
    """Until its value's guard is lifted, a use that the guard can't see raises.

    Those are C++ extensions', and a few constructors' that torch doesn't pass to subclasses.
    """
    if _CAN_SEAL:
        with torch._C.DisableTorchFunctionSubclass():
            storage = _sealed[id(parameter)] = parameter.untyped_storage()
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _UNSEEN_USE)


def _settle(parameter: torch.Tensor) -> None:
    trigger(parameter)
    trigger(parameter, of_gradient=True)


def _intercept(
    cls: type, function: Any, types: Any, arguments: Any = (), options: Any = None
) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")
    if name not in _DESCRIPTIONS:
        for tensor in _tensors_in((arguments, options)):
            trigger(tensor, of_gradient=name in _GRADIENT)
        if not any(id(tensor) in _guards for tensor in _tensors_in((arguments, options))):
            # As if never guarded, so that other subclasses among the arguments have their say.
            return function(*arguments, **(options or {}))
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **(options or {}))


def _deep_copy(parameter: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    """Parameter's own would give the copy the guarded class."""
    _settle(parameter)
    return copy.deepcopy(parameter, memo)


@functools.cache
def _guarded(plain: type) -> type:
    members = {"__torch_function__": classmethod(_intercept), "__deepcopy__": _deep_copy}
    return type(plain.__name__, (plain,), members)


def place(
    parameter: torch.Tensor, action: Callable[[torch.Tensor], None], *, of_gradient: bool
) -> None:
    """Guards the parameter's .grad, or else its value. The action must lift the guard."""
    _settle(parameter)
    _guards[id(parameter)] = _Guard(parameter, type(parameter), action, of_gradient)
    plain: type = type(parameter)
    parameter.__class__ = _guarded(plain)


def lift(parameter: torch.Tensor, *, of_gradient: bool) -> None:
    guard = _guards.get(id(parameter))
    if guard is not None and guard.of_gradient == of_gradient:
        parameter.__class__ = guard.plain_class
        del _guards[id(parameter)]
        if (storage := _sealed.pop(id(parameter), None)) is not None:
            torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
