"""Horovod's op argument."""

import enum

from .._native import Rule
from .arguments import check_flags


class ReduceOp(enum.Enum):
    Average = Rule.AVG
    Sum = Rule.SUM
    Min = Rule.MIN
    Max = Rule.MAX
    Product = Rule.PROD
    Adasum = None


Average = ReduceOp.Average
Sum = ReduceOp.Sum
Min = ReduceOp.Min
Max = ReduceOp.Max
Product = ReduceOp.Product
Adasum = ReduceOp.Adasum


def rule_of(op: ReduceOp | None, average: bool | None = None) -> Rule:
    check_flags(average=average)
    if op is None:
        return Rule.AVG if average is None or average else Rule.SUM
    if average is not None:
        raise ValueError("op and average were both given; give op alone")
    if not isinstance(op, ReduceOp):
        raise ValueError(f"op is {op!r}; give Average, Sum, Min, Max or Product")
    if op.value is None:
        raise NotImplementedError(
            "bpsr has no Adasum; use op=Average, and scale the learning rate with size()"
        )
    return Rule(op.value)
