"""What a push-pull must give, in NumPy, written from the rules in src/ops/reduce.h."""

import functools

import ml_dtypes
import numpy as np

# In the order of bpsr_type and bpsr_rule, which count from 1.
TYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float64": np.float64,
    "int8": np.int8,
    "uint8": np.uint8,
    "int16": np.int16,
    "int32": np.int32,
    "int64": np.int64,
    "bool": np.uint8,
}
RULES = {
    "sum": np.add,
    "avg": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def rules_of(kind):
    return [rule for rule in RULES if "float" not in kind or rule not in ("band", "bor", "bxor")]


def random_values(generator, kind, count):
    """Integers span their type. Floats differ in scale, so that the order of a sum shows."""
    if "float" in kind:
        values = np.ldexp(generator.standard_normal(count), generator.integers(-6, 3, count))
        return values.astype(TYPES[kind])
    values = np.frombuffer(generator.bytes(count * np.dtype(TYPES[kind]).itemsize), TYPES[kind])
    return values * generator.integers(0, 2, count, np.uint8) if kind == "bool" else values


def _level(rule, inputs, weights, divisor):
    wide = np.float64 if inputs[0].dtype == np.float64 else np.float32
    terms = [values.astype(wide) for values in inputs]
    if rule == "avg":
        terms = [term * wide(weight) for term, weight in zip(terms, weights, strict=True)]
    result = functools.reduce(RULES[rule], terms)
    return (result / wide(divisor) if rule == "avg" else result).astype(inputs[0].dtype)


def _reduce_floats(rule, inputs, machines):
    groups = {}
    for values, machine in zip(inputs, machines, strict=True):
        groups.setdefault(machine, []).append(values)
    if len(groups) == 1:
        return _level(rule, inputs, [1] * len(inputs), len(inputs))
    weights = [1 << (len(group) - 1).bit_length() for group in groups.values()]
    partials = [
        _level(rule, group, [1] * len(group), weight)
        for group, weight in zip(groups.values(), weights, strict=True)
    ]
    return _level(rule, partials, weights, len(inputs))


def _floor_of_mean(inputs):
    quotients, remainders = np.divmod(np.stack(inputs).astype(np.int64), len(inputs))
    return (quotients.sum(axis=0) + remainders.sum(axis=0) // len(inputs)).astype(inputs[0].dtype)


def reduce(kind, rule, inputs, machines):
    """inputs and machines go by rank. Floats must stay finite: the unit tests cover the rest."""
    if len(inputs) == 1:
        return inputs[0]
    if "float" in kind:
        return _reduce_floats(rule, inputs, machines)
    if kind == "bool":
        rule = "bor" if rule in ("sum", "max", "bor") else "bxor" if rule == "bxor" else "band"
        inputs = [(values != 0).astype(np.uint8) for values in inputs]
    return _floor_of_mean(inputs) if rule == "avg" else functools.reduce(RULES[rule], inputs)
