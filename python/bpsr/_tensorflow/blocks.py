"""The calls of BytePS 0.6 that cut and join tensors along their first dimension."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _blocks
from .._arrays import Array
from .._frameworks import lists
from .._frameworks.arguments import check_flags
from .._frameworks.basics import current_job, rank, size
from .._frameworks.casts import Compressor, check_compressor
from .._native import Error, Rule
from . import host
from .collectives import as_dense, checking, scoped
from .compression import Compression
from .exchange import Operation, combine


def _own_name(name: str | None) -> str | None:
    graph = host.session_graph()
    return graph.unique_name("BytePS") if name is None and graph is not None else name


def _agree_on_rows(name: str | None, purpose: str, array: Array) -> Array:
    """Gives the census's ticket."""
    form = f"rows of {lists.describe(array.dtype, array.shape[1:])}"
    return np.array(lists.census(name, purpose, [lists.Entry("rows", form)]), np.int64)


def _with_any_rows(output: Any, like: Any) -> Any:
    if like.shape.rank is not None:
        output.set_shape([None] + like.shape[1:])
    return output


def _is_differentiable(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


@host.as_written
def allgather(
    tensor: Any, same_shape: bool = True, scope: str = "", name: str | None = None
) -> Any:
    """The ranks' tensors, one after another. Their first dimensions may always differ."""
    name = _own_name(scoped(scope, name))
    with checking(name):
        check_flags(same_shape=same_shape)
        tensor = as_dense(tensor)

    def work(own: Any) -> list[Any]:
        array = np.atleast_1d(np.asarray(own))
        ticket = _agree_on_rows(name, "an allgather", array)
        sizes = _blocks.all_gather([len(array)], sizes=[1] * size(), name=name)
        return [ticket, sizes[: rank()].sum(), _blocks.all_gather(array, sizes=sizes, name=name)]

    def forward(own: Any) -> tuple[Any, Callable[[Any], Any]]:
        ticket, first, output = host.run(work, [own], [tf.int64, tf.int64, own.dtype])

        def backward(upstream: Any) -> Any:
            if not _is_differentiable(own):
                return None
            operation = Operation(Rule.AVG, name=f"gradient of {name or 'unnamed'}")
            (mean,) = combine([tf.convert_to_tensor(upstream)], operation, ticket=ticket)
            shape = tf.shape(own, tf.int64)
            rows = tf.reduce_prod(shape[:1])
            return tf.reshape(mean[first : first + rows], shape)

        return _with_any_rows(output, own), backward

    return tf.custom_gradient(forward)(tensor)


def _check_splits(array: Array, splits: Array, expected: Array) -> None:
    if array.ndim == 0:
        raise Error("the tensor has no dimension to split; reshape it first")
    if splits.shape != (size(),) or splits.min() < 0 or splits.sum() != len(array):
        raise Error(
            f"splits is {splits.tolist()}; give {size()} counts that add up to the "
            f"{len(array)} rows"
        )
    if expected.shape not in ((0,), (size(),)):
        raise Error(f"recv_splits is {expected.tolist()}; give {size()} counts, or None")


@host.as_written
def _exchange_rows(
    tensor: Any, splits: Any, expected: Any, name: str | None, ticket: Any = None
) -> tuple[Any, Any]:
    """A gradient's call is named after its forward call's ticket."""

    def work(own: Any, splits: Any, expected: Any, earlier: Any) -> list[Any]:
        with lists.naming(name, None if ticket is None else earlier) as label:
            return send(label, *map(np.asarray, (own, splits, expected)))

    def send(label: str | None, array: Array, splits: Array, expected: Array) -> list[Any]:
        with current_job().world.counting_refusals("push_pull", label):
            _check_splits(array, splits, expected)
        own_ticket = _agree_on_rows(label, "an alltoall", array)
        coming = _blocks.all_to_all(splits, receive_sizes=[1] * size(), name=label)
        with current_job().world.counting_refusals("push_pull", label):
            if expected.size and (expected != coming).any():
                raise Error(
                    f"recv_splits is {expected.tolist()}, but the ranks' splits send this one "
                    f"{coming.tolist()}; mend it, or leave it out"
                )
        output = _blocks.all_to_all(array, send_sizes=splits, receive_sizes=coming, name=label)
        return [own_ticket, coming, output]

    def forward(own: Any) -> tuple[list[Any], Callable[..., Any]]:
        inputs = [own, splits, expected, 0 if ticket is None else ticket]
        own_ticket, coming, output = host.run(work, inputs, [tf.int64, splits.dtype, own.dtype])
        coming.set_shape([None])

        def backward(upstream: Any, _: object) -> Any:
            if not _is_differentiable(own):
                return None
            label, dense = f"gradient of {name or 'unnamed'}", tf.convert_to_tensor(upstream)
            return _exchange_rows(dense, coming, splits, label, own_ticket)[0]

        return [_with_any_rows(output, own), coming], backward

    output, coming = tf.custom_gradient(forward)(tensor)
    return output, coming


def _as_counts(counts: Any) -> Any:
    tensor = tf.convert_to_tensor(counts)
    if tensor.dtype not in (tf.int32, tf.int64):
        raise ValueError(f"the splits are {tensor.dtype.name}; give int32 or int64")
    return tf.cast(tensor, tf.int32)


@host.as_written
def alltoall(
    tensor: Any,
    splits: Any,
    recv_splits: Any = None,
    scope: str = "",
    name: str | None = None,
    with_size: bool = False,
    compression: Compressor = Compression.none,
) -> Any:
    """Sends splits[r] rows to each rank r, and gives the rows that came, one rank's after another.

    with_size also gives each rank's number of them. recv_splits, if given, must be those numbers.
    """
    name = _own_name(scoped(scope, name))
    with checking(name):
        check_flags(with_size=with_size)
        check_compressor(compression)
        narrow, context = compression.compress(as_dense(tensor))
        splits = _as_counts(splits)
        expected = tf.zeros([0], tf.int32) if recv_splits is None else _as_counts(recv_splits)
    output, coming = _exchange_rows(narrow, splits, expected, name)
    output = compression.decompress(output, context)
    return (output, coming) if with_size else output
