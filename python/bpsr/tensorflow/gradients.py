"""How tapes and optimizers exchange gradients, or in asynchronous training their weights."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .._compression import Choice, Coding
from .._frameworks import lists, weights
from .._frameworks.casts import Compressor, check_compressor
from .._frameworks.names import Names
from .._native import Rule
from . import host
from .compression import compressed
from .exchange import Operation, combine

_names_in_graphs: weakref.WeakKeyDictionary[Any, Names] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Recipe:
    rule: Rule
    compression: Compressor
    sparse_as_dense: bool
    choice: Choice

    def __post_init__(self) -> None:
        check_compressor(self.compression)

    @host.as_written
    def exchange(
        self,
        gradients: Sequence[Any],
        sources: Sequence[Any],
        momentum: float,
        learning_rate: Any = 0.0,
        loss_scale: Any = 0.0,
    ) -> list[Any]:
        # Momentum moves every row, and sparse tensors don't pass through the compressor.
        if self.sparse_as_dense or momentum:
            gradients = [None if each is None else tf.convert_to_tensor(each) for each in gradients]
        variables = [source if _is_trained(source) else None for source in sources]
        coding = Coding(compression=self.choice.text, momentum=momentum)
        operation = Operation(self.rule, variables=variables, coding=coding)
        return compressed(
            self.compression,
            gradients,
            lambda narrow: combine(
                narrow, operation, learning_rate=learning_rate, loss_scale=loss_scale
            ),
        )


def check_one_pass(backward_passes_per_step: int) -> None:
    if backward_passes_per_step != 1:
        raise ValueError(
            "backward_passes_per_step must be 1; give a Keras optimizer gradient_accumulation_steps"
        )


def _is_trained(source: Any) -> bool:
    """A watched tensor is another one at each step, so there is no state to keep for it. Keras's
    float8 layers pass their new scales as gradients, which momentum would multiply."""
    return hasattr(source, "assign") and not getattr(source, "overwrite_with_gradient", False)


def snapshot(variables: Sequence[Any]) -> list[Any]:
    """Their values now, which assigning to them doesn't change."""
    return [tf.raw_ops.DeepCopy(x=tf.convert_to_tensor(variable)) for variable in variables]


@host.as_written
def trade_weights(variables: Sequence[Any], before: Sequence[Any]) -> Any:
    """Sends the servers the step that the variables have made since, and assigns their answer."""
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


def _weights_entry(variable: Any) -> lists.Entry:
    """Ranks run a Session's calls in different orders, but build them in the same."""
    if (graph := host.session_graph()) is None:
        return lists.Entry("AsyncParam", "weights", owner=variable)
    label = _names_in_graphs.setdefault(graph, Names()).take("AsyncParam", variable)
    return lists.Entry(label, "weights", owner=graph)


def _with_loan(entry: lists.Entry, loan: lists.Loan) -> lists.Entry:
    return dataclasses.replace(entry, lend=lambda: loan)
