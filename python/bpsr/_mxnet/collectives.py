"""Push-pull and broadcast, in place."""

from collections.abc import Mapping
from typing import Any

import mxnet as mx

from .._arrays import Array
from .._call import integer
from .._compression import Coding
from .._elementwise import push_pull
from .._frameworks import basics, lists
from .._frameworks.compression_params import declared
from . import engine, memory

_UNNAMED = "byteps.noname"

_declared: dict[str, Coding] = {}


def byteps_declare_tensor(name: str, **kwargs: Any) -> None:
    """Needed only to choose a compressor for name, by keywords such as byteps_compressor_type."""
    if kwargs:
        _declared[name] = declared(kwargs)


def byteps_push_pull(
    tensor: Any,
    version: int = 0,
    priority: int = 0,
    name: str | None = None,
    is_average: bool = True,
) -> None:
    """Replaces tensor by the ranks' mean or sum. Returns at once; reading the tensor waits."""
    name = name or _UNNAMED
    world, coding = basics.current_job().world, _declared.get(name, Coding())
    try:
        host = memory.on_host(tensor)
    except Exception:
        with world.counting_refusals("push_pull", name):
            engine.finish(name)  # The refusal must count after them.
            raise

    def work(array: Array) -> None:
        push_pull(
            array,
            bool(is_average),
            name,
            priority,
            out=array,
            group=world,
            gradient=bool(coding),
            **coding,
        )

    with mx.autograd.pause():
        engine.in_turn(name, host, world, work)
        memory.write_back(host, tensor)


def broadcast_arrays(arrays: Mapping[str, Any], root_rank: int) -> None:
    with basics.current_job().world.counting_refusals("push_pull"):
        root = integer(root_rank, "root_rank", 0, basics.size() - 1)
        hosts = [memory.on_host(array) for array in arrays.values()]
    with mx.autograd.pause():
        memory.in_place(hosts, list(arrays), lambda entries: lists.broadcast(None, entries, root))
        for host, array in zip(hosts, arrays.values(), strict=True):
            memory.write_back(host, array)


def broadcast_parameters(params: Any, root_rank: int = 0) -> None:
    """Gives each NDArray of a dict root_rank's values, and waits for that."""
    if isinstance(params, mx.gluon.ParameterDict):
        raise TypeError(
            "a ParameterDict needs no broadcast_parameters(); DistributedTrainer broadcasts it in "
            "its first step"
        )
    if not isinstance(params, Mapping):
        raise ValueError(f"params is a {type(params).__name__}; pass a dict of NDArrays")
    broadcast_arrays({f"parameter_{key}": params[key] for key in sorted(params)}, root_rank)
