"""A list of tensors, dense, sparse or None, combined across ranks in one differentiable step."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .._compression import Coding
from .._frameworks import lists
from .._frameworks.basics import rank
from .._frameworks.names import current_names
from .._frameworks.states import State
from .._native import Rule
from . import half_range, host


@dataclasses.dataclass(frozen=True)
class Operation:
    """A push-pull by rule, or else a broadcast from root."""

    rule: Rule | None = None
    root: int = 0
    name: str | None = None
    states: Sequence[weakref.ref[State] | None] = ()
    """For each tensor that is a variable's gradient. TensorFlow never frees a traced operation."""
    coding: Coding = dataclasses.field(default_factory=lambda: Coding())
    skips_overflows: bool = False
    is_halved: bool = False
    """Wider floats travel as float16, scaled into its range."""


def _entry(label: str, parts: Sequence[Any], height: int, outputs: list[Any]) -> lists.Entry:
    """Appends to outputs, which are filled in as the entry is sent."""
    if not parts:
        return lists.Entry(label, lists.ABSENT)
    values, place = parts[0], len(outputs)
    outputs += [None] * len(parts)
    if len(parts) == 2:
        row = lists.describe(values.dtype.as_numpy_dtype, values.shape[1:])
        among = f", out of {height}" if height >= 0 else ""
        rows = lists.Rows(*map(np.asarray, parts))
        return lists.Entry(label, f"sparse rows of {row}{among}", lambda: rows)

    def lend() -> lists.Loan:
        outputs[place], view = host.new_tensor(values)
        return np.asarray(values), view

    form = lists.describe(values.dtype.as_numpy_dtype, values.shape)
    return lists.Entry(label, form, lend)


def _as_gradient(entry: lists.Entry, state: State | None, graph: Any) -> lists.Entry:
    """A Session runs its calls at once, in another order on each rank, so there the call gives the
    name. One from the variable could pair its gradient in one call with that in another."""
    entry = dataclasses.replace(entry, is_gradient=True, state=state)
    if graph is None and state is not None:
        return dataclasses.replace(entry, label="Gradient", owner=state)
    return dataclasses.replace(entry, label=current_names().take(f"Gradient.{entry.label}", graph))


def _cut(flat: Sequence[Any], widths: Sequence[int]) -> list[Sequence[Any]]:
    ends = np.cumsum(widths, dtype=int).tolist()
    return [flat[end - width : end] for width, end in zip(widths, ends, strict=True)]


def _work(
    operation: Operation, widths: Sequence[int], has_ticket: bool, graph: Any
) -> Callable[..., list[Any]]:
    def work(factors: Any, ticket: Any, heights: Any, *flat: Any) -> list[Any]:
        with lists.naming(operation.name, ticket if has_ticket else None) as name:
            return convert_and_send(name, factors, heights, flat)

    def convert_and_send(
        name: str | None, factors: Any, heights: Any, flat: Sequence[Any]
    ) -> list[Any]:
        if not (operation.is_halved and operation.rule):
            return send(name, factors, heights, flat)
        firsts = zip(itertools.accumulate(widths, initial=0), widths, strict=False)
        wide = {i: (flat[i], n == 2) for i, n in firsts if n and half_range.applies(flat[i].dtype)}
        scales, halves = half_range.agree_on_scales(name, operation.rule, wide), list(flat)
        for place, scale in scales.items():
            halves[place] = half_range.narrowed(flat[place], scale)
        own_ticket, *results = send(name, factors, heights, halves)
        for place, scale in scales.items():
            results[place] = half_range.widened(results[place], scale, flat[place].dtype)
        return [own_ticket, *results]

    def send(name: str | None, factors: Any, heights: Any, flat: Sequence[Any]) -> list[Any]:
        outputs: list[Any] = []
        entries, dense_rows = [], np.asarray(heights).tolist()
        for place, parts in enumerate(_cut(flat, widths)):
            state = operation.states[place] if operation.states else None
            entry = _entry(f"{name or 'unnamed'}.{place}", parts, dense_rows[place], outputs)
            entries.append(entry if state is None else _as_gradient(entry, state(), graph))
        if operation.rule is None:
            outcome = lists.broadcast(name, entries, operation.root)
        else:
            coding = operation.coding.copy()
            coding["learning_rate"], coding["loss_scale"] = np.asarray(factors).tolist()
            outcome = lists.push_pull(
                name, entries, operation.rule, coding, operation.skips_overflows
            )
        filled = [
            each
            for result, own in zip(outcome.results, _cut(outputs, widths), strict=True)
            for each in (result if isinstance(result, lists.Rows) else own)
        ]
        return [np.array(outcome.ticket, np.int64), *filled]

    return work


def _backward(operation: Operation, upstream: Sequence[Any], ticket: Any) -> list[Any]:
    """Ranks may reach gradients in different orders, so each is named after its forward call."""
    if operation.rule not in (None, Rule.SUM, Rule.AVG):
        raise NotImplementedError("only sums and averages have gradients; use tf.stop_gradient")
    name = f"gradient of {operation.name or 'unnamed'}"
    dense = [None if each is None else tf.convert_to_tensor(each) for each in upstream]
    reverse = Operation(operation.rule or Rule.SUM, name=name, is_halved=operation.is_halved)
    combined = combine(dense, reverse, ticket=ticket)
    if operation.rule is None and rank() != operation.root:
        return [None if each is None else _zeros_after(each) for each in combined]
    return combined


def _zeros_after(tensor: Any) -> Any:
    """A gradient's graph drops what its results don't depend on, but the root is waiting."""
    with tf.control_dependencies([tensor]):
        return tf.identity(tf.zeros_like(tensor))


def _parts(tensor: Any) -> list[Any]:
    if isinstance(tensor, tf.IndexedSlices):
        return [tensor.values, tensor.indices]
    return [] if tensor is None else [tf.convert_to_tensor(tensor)]


def _heights(tensors: Sequence[Any]) -> Any:
    """The number of rows that each sparse tensor stands for, or else -1."""
    shapes = [each.dense_shape if isinstance(each, tf.IndexedSlices) else None for each in tensors]
    heights = [-1 if each is None else tf.cast(each[0], tf.int64) for each in shapes]
    return tf.convert_to_tensor(heights, tf.int64)


def combine(
    tensors: Sequence[Any],
    operation: Operation,
    *,
    learning_rate: Any = 0.0,
    loss_scale: Any = 0.0,
    ticket: Any = None,
) -> list[Any]:
    """A sparse result has every rank's rows, and no gradient."""
    graph = host.session_graph()
    if operation.name is None and graph is not None:
        operation = dataclasses.replace(operation, name=graph.unique_name("BytePS"))
    pieces = [_parts(tensor) for tensor in tensors]
    widths = [len(parts) for parts in pieces]
    inputs = [part for parts in pieces for part in parts]
    is_dense = [width == 1 for width in widths for _ in range(width)]
    factors = tf.stack([tf.cast(factor, tf.float32) for factor in (learning_rate, loss_scale)])
    heights = _heights(tensors)
    work = _work(operation, widths, ticket is not None, graph)

    def forward(*flat: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        own_ticket, *outputs = host.run(
            work,
            [tf.stop_gradient(factors), 0 if ticket is None else ticket, heights, *flat],
            [tf.int64, *(each.dtype for each in flat)],
        )
        for output, source, dense in zip(outputs, flat, is_dense, strict=True):
            output.set_shape(source.shape if dense else [None] + source.shape[1:])

        def backward(*upstream: Any) -> list[Any]:
            wanted = [
                each if dense and (source.dtype.is_floating or source.dtype.is_complex) else None
                for each, source, dense in zip(upstream, flat, is_dense, strict=True)
            ]
            return _backward(operation, wanted, own_ticket)

        return outputs, backward

    outputs = tf.custom_gradient(forward)(*inputs) if inputs else forward()[0]
    return [
        tf.IndexedSlices(*parts, tensor.dense_shape) if len(parts) == 2 else next(iter(parts), None)
        for tensor, parts in zip(tensors, _cut(outputs, widths), strict=True)
    ]
