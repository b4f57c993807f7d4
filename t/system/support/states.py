"""Weights that a job's servers hold, with what they should be."""

import numpy as np
import reference
from operations import Call


class Weights:
    """With whole_numbers, the order of updates doesn't change their sum."""

    def __init__(self, make, name, count, kind="float32", whole_numbers=False):
        self.make, self.kind, self.whole_numbers = make, kind, whole_numbers
        self.fields = {"name": name, "count": count, "type": kind}
        self.held = None

    def _values(self):
        generator, count = self.make.generator, self.fields["count"]
        if self.whole_numbers:
            return generator.integers(-1000, 1000, count).astype(reference.TYPES[self.kind])
        return reference.random_values(generator, self.kind, count)

    def share(self):
        """A call for each rank."""
        values = [self._values() for _ in self.make.machines]
        self.held = values[0]
        return [Call("share_weights", self.fields, own, self.held) for own in values]

    def update(self, delta=None, is_racing=False, counts=True, **options):
        """One rank's call. They must be applied in the order in which they were made here."""
        delta = self._values() if delta is None else np.asarray(delta)
        if counts:
            self.held = reference.reduce(self.kind, "sum", [self.held, delta], [0, 0])
        return Call(
            "update_weights", self.fields | options, delta, None if is_racing else self.held
        )
