"""How optimizers trade their steps for the servers' weights."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .._frameworks import lists, server_weights, weights
from .._frameworks.basics import current_job, rank
from .._frameworks.names import Names, current_names
from . import host

_names_in_graphs: weakref.WeakKeyDictionary[Any, Names] = weakref.WeakKeyDictionary()


def snapshot(variables: Sequence[Any]) -> list[Any]:
    """Their values now, which assigning to them doesn't change."""
    return [tf.raw_ops.DeepCopy(x=tf.convert_to_tensor(variable)) for variable in variables]


@host.as_written
def trade_weights(variables: Sequence[Any], before: Sequence[Any]) -> Any:
    """Sends the servers the step that the variables have made since, and assigns their answer."""
    host.refuse_arguments(variables, "the servers' weights")
    entries = [_weights_entry(variable) for variable in variables]

    def work(*tensors: Any) -> list[Any]:
        outputs = []
        lending = []
        for entry, old, new in zip(entries, tensors[::2], tensors[1::2], strict=True):
            output, view = host.new_tensor(new)
            np.copyto(view, np.asarray(new))
            outputs.append(output)
            lending.append(_with_loan(entry, (np.asarray(old), view)))
        weights.trade(lending)
        return outputs

    inputs = [each for pair in zip(before, snapshot(variables), strict=True) for each in pair]
    values = host.run(work, inputs, [each.dtype for each in before])
    for value, old in zip(values, before, strict=True):
        value.set_shape(old.shape)
    return tf.group([each.assign(value) for each, value in zip(variables, values, strict=True)])


def pull_weights(variables: Iterable[Any]) -> Any:
    """Trades a step of nothing."""
    variables = list(variables)
    return trade_weights(variables, snapshot(variables)) if variables else tf.no_op()


@host.as_written
def note_broadcast(variables: Sequence[Any], values: Sequence[Any], root_rank: int) -> Any:
    entries = [_weights_entry(variable) for variable in variables]

    def work(*tensors: Any) -> list[Any]:
        names = current_names()
        for entry, tensor in zip(entries, tensors, strict=True):
            if (
                rank() != root_rank
                and (name := names.peek(entry.label, entry.owner)) in names.shared
            ):
                server_weights.of(current_job().world).note_received(np.asarray(tensor), name)
        return [True]

    return host.run(work, values, [tf.bool])[0]


def _weights_entry(variable: Any) -> lists.Entry:
    """Ranks run a Session's calls in different orders, but build them in the same."""
    if (graph := host.session_graph()) is None:
        return lists.Entry("AsyncParam", "weights", owner=variable)
    label = _names_in_graphs.setdefault(graph, Names()).take("AsyncParam", variable)
    return lists.Entry(label, "weights", owner=graph)


def _with_loan(entry: lists.Entry, loan: lists.Loan) -> lists.Entry:
    return dataclasses.replace(entry, lend=lambda: loan)
