"""Runs Python on tensors' own memory, eagerly or as one operation of a graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from .. import _dlpack
from .._arrays import Array

_CPU = "/device:CPU:0"

F = TypeVar("F", bound=Callable[..., Any])


def as_written(function: F) -> F:
    """Keeps AutoGraph from rewriting it and all that it calls, which takes seconds."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))


class _Producer:
    """Older versions' tensors have no __dlpack__."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __dlpack__(self) -> object:
        return tf.experimental.dlpack.to_dlpack(self._tensor)


def new_tensor(like: Any) -> tuple[Any, Array]:
    """Uninitialized, with a view through which to fill it. TensorFlow would copy an array."""
    with tf.device(_CPU):
        tensor = tf.raw_ops.Empty(shape=np.array(like.shape, np.int32), dtype=like.dtype)
    return tensor, _dlpack.view(_Producer(tensor))


def in_session_graph() -> bool:
    """Such a graph runs what is fetched, in any order, so its operations need names."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def session_graph() -> Any:
    """The one that is being built, or None."""
    if not in_session_graph():
        return None
    with tf.init_scope():
        return tf.compat.v1.get_default_graph()


def refuse_arguments(variables: Iterable[Any], state: str) -> None:
    """One trace serves all arguments of a shape, so it can't tell whose state to use."""
    graph, arguments = tf.compat.v1.get_default_graph(), set[int]()
    while graph.building_function:
        arguments.update(map(id, graph.inputs))
        graph = graph.outer_graph
    # A strategy's variables have no one handle, and are traced by their identity.
    plain = (
        each
        for each in variables
        if isinstance(each, tf.Variable) and not isinstance(each, tf.distribute.DistributedValues)
    )
    if arguments and any(id(getattr(each, "handle", None)) in arguments for each in plain):
        raise ValueError(
            f"bpsr keeps {state} for each variable, but this tf.function takes variables as "
            "arguments, and would mix up those of different calls; pass it the model, or let it "
            "refer to the variables from outside"
        )


def _refuse_xla() -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA can't compile bpsr's operations. Pass jit_compile=False to Model.compile or to "
            "this tf.function; the forward and backward passes can keep jit_compile=True in a "
            "tf.function of their own, whose gradients you then exchange"
        )


@as_written
def run(work: Callable[..., list[Any]], inputs: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    """work gets eager tensors, and gives tensors or arrays of those dtypes."""
    if tf.executing_eagerly():
        return [tf.convert_to_tensor(each) for each in work(*inputs)]
    _refuse_xla()
    # tf.function keeps its operations in program order, but the graph of its gradient doesn't, and
    # there waiting operations could fill each rank's threads in another order.
    graph = tf.compat.v1.get_default_graph()
    earlier = graph.get_collection_ref(f"bpsr {id(graph)}") if graph.building_function else []
    with tf.device(_CPU), tf.control_dependencies(earlier[-1:]):
        outputs = list(tf.py_function(work, list(inputs), list(dtypes), name="bpsr"))
    earlier.append(outputs[0].op)
    return outputs
