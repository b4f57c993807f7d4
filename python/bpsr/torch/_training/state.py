"""Makes the ranks' parameters, optimizers and objects the same."""

import concurrent.futures
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ... import _failures, _objects, _pickles
from ..._compression_state import following, read
from .._checkpoints import states_of
from . import chain, collectives
from .collectives import checking, full_name
from .process_sets import ProcessSet, global_process_set, place_of_root

T = TypeVar("T")
_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Gives every rank the root's object, which is pickled."""
    group = process_set.group()
    with checking(group, name):
        root = place_of_root(group, root_rank)
    return _objects.broadcast_object(obj, root, name=full_name(name), group=group)


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Gives every rank's object, in order of rank."""
    return _objects.allgather_object(obj, name=full_name(name), group=process_set.group())


def _named(params: Any) -> list[tuple[object, Any]]:
    if isinstance(params, Mapping):
        return sorted(params.items(), key=lambda item: str(item[0]))
    if isinstance(params, torch.Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"params is a {type(params).__name__}; give model.state_dict()")
    return [item if isinstance(item, tuple) else (i, item) for i, item in enumerate(params)]


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, torch.Tensor] | torch.Tensor],
    root_rank: int,
    prefix: str = "Parameter.",
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites the tensors of a state_dict, or of named_parameters, with the root's."""
    group, handles, refusal = process_set.group(), [], None
    for key, tensor in _named(params):
        try:
            if tensor is not None:
                name = f"{prefix}{key}"
                handles.append(collectives.broadcast(group, tensor, root_rank, name, in_place=True))
        except ValueError as error:
            # The rest still go, as the peers are waiting for them.
            refusal = refusal or ValueError(f"{key} can't be broadcast: {error}")
    everything = chain.start(chain.all_of(handles))
    if refusal is not None:
        concurrent.futures.wait([everything])
        _failures.dismiss(everything.failure)
        raise refusal
    everything.wait()


def _without_tensors(value: object) -> tuple[bytes, list[torch.Tensor]]:
    """Pickles all but the dense tensors, which can travel without being copied."""
    tensors: list[torch.Tensor] = []

    class Pickler(_pickles.Pickler):
        def persistent_id(self, item: object) -> object:
            if not isinstance(item, torch.Tensor) or item.layout != torch.strided:
                return None
            tensors.append(item)
            return len(tensors) - 1

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue(), tensors


def _form(tensor: torch.Tensor) -> _Form:
    strides = torch.empty_like(tensor, device="meta").stride()
    return tuple(tensor.shape), strides, tensor.dtype, tensor.is_cuda


def broadcast_with_tensors(
    value: T,
    root_rank: int,
    name: str,
    gpu: torch.device | str,
    load: Callable[[bytes, int, Sequence[torch.Tensor]], T],
    process_set: ProcessSet = global_process_set,
) -> T:
    """Gives every rank the root's value. Tensors from a GPU land on gpu, and load builds the rest
    round them, last, so that a refusal leaves no peer waiting."""
    group = process_set.group()
    is_root, outline = group.job.rank == root_rank, b""
    forms: list[_Form] = []
    with checking(group, name):
        root = place_of_root(group, root_rank)
        if is_root:
            outline, tensors = _without_tensors(value)
            forms = list(map(_form, tensors))
    outline, forms = _objects.broadcast_state((outline, forms), root, full_name(name), group)
    if not is_root:
        tensors = [
            torch.empty_strided(shape, strides, dtype=dtype, device=gpu if is_cuda else "cpu")
            for shape, strides, dtype, is_cuda in forms
        ]
    broadcast_parameters(tensors, root_rank, f"{name}.", process_set)
    return value if is_root else load(outline, root_rank, tensors)


def groups_with_state(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Its groups, with each parameter's state in that parameter's place."""
    return [
        each | {"params": [optimizer.state.get(parameter) for parameter in each["params"]]}
        for each in optimizer.param_groups
    ]


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    prefix: str = "Parameter.",
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's state and group options, whatever state it had itself."""
    gpus = (p.device for each in optimizer.param_groups for p in each["params"] if p.is_cuda)
    own, name = groups_with_state(optimizer), f"{prefix}optimizer"
    states = states_of(optimizer)
    kept = read(states, process_set.group().rank)

    def load(outline: bytes, sender: int, tensors: Sequence[torch.Tensor]) -> Any:
        remedy = "name it in torch.serialization.add_safe_globals on every rank"
        return _pickles.load(outline, sender, [own], remedy, outside=tensors)

    groups, roots = broadcast_with_tensors(
        (own, kept), root_rank, name, next(gpus, "cuda"), load, process_set
    )
    if groups is not own:
        adopt_groups(optimizer, groups)
        for state, saved, leaders in zip(states, kept, roots, strict=True):
            state.load(following(saved, leaders), is_own=True)


def adopt_groups(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]) -> None:
    """load_state_dict would cast the state to each parameter's type, unlike the root's."""
    theirs, ours = ([len(each["params"]) for each in g] for g in (groups, optimizer.param_groups))
    if theirs != ours:
        raise ValueError(
            f"the root's optimizer has groups of {theirs} parameters, and this rank's {ours}; "
            "build the same optimizer on every rank"
        )
    optimizer.state.clear()
    for own, received in zip(optimizer.param_groups, groups, strict=True):
        for parameter, state in zip(own["params"], received.pop("params"), strict=True):
            if state is not None:
                optimizer.state[parameter] = state
        own.update(received)
