"""Push-pull and broadcast, in place."""

from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np

from .._arrays import Array, address, element_type
from .._compression import Coding
from .._frameworks import basics
from .._frameworks.arguments import check_flags, check_integers, check_texts
from .._frameworks.compression_params import declared
from .._layout import shape_tag
from .._native import Rule
from . import engine, memory, parameters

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
    given, name = name, name if name and isinstance(name, str) else _UNNAMED
    world, coding = basics.current_job().world, _declared.get(name, Coding())
    try:
        check_integers(version=version, priority=priority)
        check_texts(name=given)
        check_flags(is_average=is_average)
        host, rule = memory.on_host(tensor), Rule.AVG if is_average else Rule.SUM
        kind, _ = element_type(np.dtype(host.dtype), rule)
    except Exception:
        with world.counting_refusals("push_pull", name):
            engine.finish(name)  # The refusal must count after them.
            raise

    def work(array: Array) -> None:
        world.submit(
            "push_pull",
            *(address(array), address(array), array.size, kind, rule),
            finish=lambda: None,
            keep=array,
            name=name,
            priority=int(priority),
            gradient=bool(coding),
            layout=shape_tag(array.shape),
            **coding,
        ).wait()

    with mx.autograd.pause():
        engine.in_turn(name, host, world, work)
        memory.write_back(host, tensor)


def broadcast_parameters(params: Any, root_rank: int = 0) -> None:
    """Gives a dict's NDArrays, or Gluon's parameters, root_rank's values, and waits for that.

    A parameter whose shape no rank knows yet gets them when it is first used.
    """
    if isinstance(params, mx.gluon.ParameterDict):
        params = dict(params.items())
    if not isinstance(params, Mapping):
        raise ValueError(
            f"params is a {type(params).__name__}; pass a dict of NDArrays, or a ParameterDict"
        )
    if params and all(isinstance(each, mx.gluon.Parameter) for each in params.values()):
        parameters.Broadcast(parameters.in_order(params), root_rank, for_training=False).advance()
    else:
        arrays = {f"parameter_{key}": params[key] for key in sorted(params)}
        parameters.broadcast_arrays(arrays, root_rank)
