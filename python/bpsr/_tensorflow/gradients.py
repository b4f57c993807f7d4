"""How tapes and optimizers exchange gradients."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .._compression import Choice, Coding
from .._frameworks.arguments import check_flags
from .._frameworks.casts import Compressor, check_compressor
from .._frameworks.states import State
from .._native import Rule
from . import host
from .compression import Compression, combine_compressed
from .exchange import Operation


@dataclasses.dataclass(frozen=True)
class Recipe:
    rule: Rule = Rule.AVG
    compression: Compressor = Compression.none
    sparse_as_dense: bool = False
    choice: Choice = Choice()

    def __post_init__(self) -> None:
        check_compressor(self.compression)
        check_flags(sparse_as_dense=self.sparse_as_dense)

    @host.as_written
    def exchange(
        self,
        gradients: Sequence[Any],
        sources: Sequence[Any],
        state_of: Callable[[Any], State],
        momentum: float,
        learning_rate: Any = 0.0,
        loss_scale: Any = 0.0,
        skips_overflows: bool = False,
    ) -> list[Any]:
        """state_of is asked for each source that is a variable."""
        # Momentum moves every row, and sparse tensors don't pass through the compressor.
        if self.sparse_as_dense or momentum:
            gradients = [None if each is None else tf.convert_to_tensor(each) for each in gradients]
        variables = [source if is_trained(source) else None for source in sources]
        if momentum or self.choice.keeps_residuals:
            host.refuse_arguments(variables, "a compressor's residual and momentum")
        coding = Coding(compression=self.choice.text, momentum=momentum)
        states = [None if each is None else weakref.ref(state_of(each)) for each in variables]
        operation = Operation(
            self.rule, states=states, coding=coding, skips_overflows=skips_overflows
        )
        is_coded = bool(momentum) or self.choice.compresses
        factors = {"learning_rate": learning_rate, "loss_scale": loss_scale}
        return combine_compressed(self.compression, gradients, operation, is_coded, **factors)


def check_one_pass(backward_passes_per_step: int) -> None:
    if backward_passes_per_step != 1:
        raise ValueError(
            "backward_passes_per_step must be 1; give a Keras optimizer gradient_accumulation_steps"
        )


def is_trained(source: Any) -> bool:
    """A watched tensor is another one at each step, so there is no state to keep for it. Keras's
    float8 layers pass their new scales as gradients, which momentum would multiply."""
    return hasattr(source, "assign") and not getattr(source, "overwrite_with_gradient", False)
