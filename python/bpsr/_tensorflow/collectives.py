"""Push-pull and broadcast. Calls without a name match by their order."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from .._call import integer
from .._frameworks.arguments import check_devices, check_flags, check_texts
from .._frameworks.basics import current_job, is_asynchronous, size
from .._frameworks.casts import Compressor, check_compressor
from .._frameworks.reduce_ops import ReduceOp, rule_of
from .._native import Rule
from . import host
from .asynchronous import note_broadcast
from .compression import Compression, combine_compressed
from .exchange import Operation, combine


def checking(name: str | None) -> contextlib.AbstractContextManager[None]:
    """A call that is refused must fail its peers' too. Tracing is not yet a call."""
    if tf.executing_eagerly():
        return current_job().world.counting_refusals("push_pull", name)
    return contextlib.nullcontext()


def scoped(scope: str, name: str | None) -> str | None:
    with checking(name):
        check_texts(scope=scope, name=name)
    return f"{scope or ''}{name}" if name else None


def is_seed(name: object) -> bool:
    """Whether a variable holds a Keras layer's random state. Ranks that shared it would all drop
    out the same units."""
    return name == "seed_generator_state"


def _listed(values: Iterable[Any]) -> list[Any]:
    if isinstance(values, Mapping):
        raise ValueError("a dict was given; give a list, such as tf.nest.flatten makes of it")
    return list(values)


def _as_tensor(value: Any) -> Any:
    if value is None or isinstance(value, tf.IndexedSlices):
        return value
    return as_dense(value)


def as_dense(value: Any) -> Any:
    tensor = tf.convert_to_tensor(value)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise ValueError(f"a tensor of {tensor.dtype.name} can't be sent; pass numbers")
    return tensor


def grouped_push_pull(
    tensors: Iterable[Any],
    average: bool | None = None,
    *,
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    name: str | None = None,
) -> list[Any]:
    """As push_pull for each, but they travel together. None passes through."""
    return _push_pull_all(tensors, average, compression, op, scoped("", name))


@host.as_written
def _push_pull_all(
    tensors: Iterable[Any],
    average: bool | None,
    compression: Compressor,
    op: ReduceOp | None,
    name: str | None,
    enable_async: bool = False,
) -> list[Any]:
    with checking(name):
        check_compressor(compression)
        rule, inputs = rule_of(op, average), [_as_tensor(tensor) for tensor in _listed(tensors)]
    operation = Operation(Rule.SUM if enable_async and rule is Rule.AVG else rule, name=name)
    return combine_compressed(compression, inputs, operation)


def push_pull(
    tensor: Any,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    enable_async: bool = False,
    name: str | None = None,
) -> Any:
    """The mean of the ranks' tensors, or what op gives. IndexedSlices stay sparse."""
    name = scoped(scope, name)
    with checking(name):
        check_devices(device_dense=device_dense, device_sparse=device_sparse)
        check_flags(enable_async=enable_async)
    return _push_pull_all([tensor], average, compression, op, name, enable_async)[0]


@host.as_written
def _broadcast_all(values: Sequence[Any], root_rank: int, name: str | None) -> list[Any]:
    with checking(name):
        root = integer(root_rank, "root_rank", 0, size() - 1)
        inputs = [as_dense(value) for value in values]
    return combine(inputs, Operation(root=root, name=name))


def broadcast(
    tensor: Any, root_rank: int, scope: str = "", name: str | None = None, is_variable: bool = True
) -> Any:
    """root_rank's tensor. The argument is left as it is, even if it is a variable."""
    return _broadcast_all([tensor], root_rank, scoped(scope, name))[0]


def broadcast_variables(variables: Iterable[Any], root_rank: int, scope: str = "") -> Any:
    """Gives each variable root_rank's value. For a Session, returns the operation to run.

    The seeds among a Keras model's variables are left alone, unless nothing else is given.
    """
    with checking(None):
        check_texts(scope=scope)
        given = _listed(variables)
    variables = [each for each in given if not is_seed(getattr(each, "name", None))] or given
    values = _broadcast_all(variables, root_rank, None)
    assigned = [each.assign(value) for each, value in zip(variables, values, strict=True)]
    if is_asynchronous():
        assigned.append(note_broadcast(variables, values, root_rank))
    return tf.group(assigned) if host.in_session_graph() else None


def broadcast_global_variables(root_rank: int) -> Any:
    """For a Session's graph."""
    if not host.in_session_graph():
        raise RuntimeError(
            "only a Session's graph has global variables; call broadcast_variables() on the "
            "model's and the optimizer's, or use BroadcastGlobalVariablesCallback"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)
