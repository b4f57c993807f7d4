"""Operations as the tests describe them: a call for each rank, and the result to expect."""

import dataclasses

import numpy as np
import reference

# A long tensor repeats this many values. It is prime, so a misplaced piece can't look right.
PERIOD = 65537
KIB = 1 << 10
MIB = 1 << 20


@dataclasses.dataclass
class Call:
    """One rank's call. fields are driver.c's, with types and rules by name."""

    verb: str
    fields: dict
    values: np.ndarray | None = None
    expected: np.ndarray | None = None

    def but(self, **fields):
        return dataclasses.replace(self, fields=self.fields | fields)


class Operations:
    """Makes operations, each a list of calls by rank. machines gives each rank's machine."""

    def __init__(self, machines, seed=1):
        self.machines = list(machines)
        self.generator = np.random.default_rng(seed)

    def values(self, kind, count):
        length = count if count <= 4 * PERIOD else PERIOD
        return [reference.random_values(self.generator, kind, length) for _ in self.machines]

    def push_pull(self, count, kind="float32", rule="sum", values=None, expected=None, **options):
        values = self.values(kind, count) if values is None else values
        if expected is None:
            expected = reference.reduce(kind, rule, values, self.machines)
        fields = {"count": count, "type": kind, "rule": rule, **options}
        return [Call("push_pull", fields, own, expected) for own in values]

    def broadcast(self, count, root, kind="float32", values=None, **options):
        values = self.values(kind, count) if values is None else values
        fields = {"count": count, "type": kind, "root": root, **options}
        return [Call("broadcast", fields, own, values[root]) for own in values]

    def barrier(self, **options):
        return [Call("barrier", options) for _ in self.machines]


def by_rank(operations):
    """Turns a list of operations into each rank's list of calls."""
    return [list(calls) for calls in zip(*operations, strict=True)]


def tensor_bytes(operations):
    return sum(calls[0].fields["count"] * calls[0].values.itemsize for calls in operations)
