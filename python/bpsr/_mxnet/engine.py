# mypy: allow-subclassing-any
"""Runs push-pulls as custom operators.

MXNet's engine then orders each with the other uses of its array, and gives it a thread of its own
on which to wait.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import mxnet as mx

from .. import _ending
from .._arrays import Array
from .._frameworks import basics
from .._job import Group
from .._native import Error
from . import memory

_OPERATOR = "bpsr_push_pull"
_MARK = "bpsr: "

Work = Callable[[Array], object]


class _Turns:
    """The push-pulls of one name that have yet to start."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._numbers = itertools.count()
        self._waiting: collections.deque[tuple[int, Group, Work]] = collections.deque()
        # Each writes it too, so that they start in the order of the calls.
        self._baton = mx.nd.zeros(1, mx.cpu())

    def add(self, host: Any, group: Group, work: Work) -> None:
        number, arrays = next(self._numbers), [host.as_nd_ndarray(), self._baton]
        self._waiting.append((number, group, work))
        mx.nd.Custom(*arrays, op_type=_OPERATOR, turns=id(self), number=number, out=arrays)

    def run(self, number: int, array: Array) -> None:
        while self._waiting[0][0] != number:
            self._refuse_skipped()
        self._waiting.popleft()[2](array)

    def finish(self) -> None:
        """Raises a failure that nobody has read, since MXNet raises each only once."""
        try:
            self._baton.wait_to_read()
        except ValueError as error:  # Without the traceback of _fail's operator.
            raise ValueError(str(error).split(_MARK, 1)[-1].strip()) from None
        finally:
            while self._waiting:
                self._refuse_skipped()

    def _refuse_skipped(self) -> None:
        """MXNet skips an operator whose input has failed, but the peers have counted that call."""
        _, group, _ = self._waiting.popleft()
        with contextlib.suppress(Error), group.counting_refusals("push_pull", self._name):
            raise Error("the tensor could not be computed")


_by_name: dict[str, _Turns] = {}
# An operator's arguments are text, which a name might not survive.
_by_id: dict[int, _Turns] = {}


def _fail(output: Any, error: Error) -> None:
    """Makes reading the operator's outputs raise ValueError. An exception from the operator
    itself would lose its text."""
    with mx.util.np_shape():
        never = mx.nd.zeros(1, mx.cpu()).as_np_ndarray().astype(bool)
        failed = mx.npx.constraint_check(never, f"{_MARK}{error}")
        failed.astype(output.dtype).reshape(1).as_nd_ndarray().copyto(output)


class _Operator(mx.operator.CustomOp):
    def __init__(self, turns: _Turns, number: int) -> None:
        super().__init__()
        self._turns, self._number = turns, number

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        try:
            self._turns.run(self._number, memory.view(out_data[0]))
        except Error as error:
            _fail(out_data[1], error)


class _Description(mx.operator.CustomOpProp):
    def __init__(self, turns: str, number: str) -> None:
        super().__init__(need_top_grad=False)
        self._turns, self._number = _by_id[int(turns)], int(number)

    def list_arguments(self) -> list[str]:
        return ["data", "baton"]

    def list_outputs(self) -> list[str]:
        return ["data", "baton"]

    def infer_shape(self, in_shape: Any) -> tuple[Any, Any, Any]:
        return in_shape, in_shape, []

    def infer_type(self, in_type: Any) -> tuple[Any, Any, Any]:
        return in_type, in_type, []

    def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> _Operator:
        return _Operator(self._turns, self._number)


mx.operator.register(_OPERATOR)(_Description)


def in_turn(name: str, host: Any, group: Group, work: Work) -> None:
    """work gets host's memory once MXNet and name's earlier push-pulls are done with it."""
    if name not in _by_name:
        turns = _by_name[name] = _Turns(name)
        _by_id[id(turns)] = turns
    _by_name[name].add(host, group, work)


def finish(name: str) -> None:
    """Waits for name's push-pulls."""
    if name in _by_name:
        _by_name[name].finish()


@_ending.finish_at_exit
def _finish_all() -> None:
    if _ending.is_failing():
        return
    failure = None
    for turns in _by_name.values():
        try:
            turns.finish()
        except (ValueError, mx.MXNetError) as error:
            failure = failure or error
    if failure is not None:
        raise failure


basics.before_leaving.append(_finish_all)
