"""Names for tensors whose state the job keeps: residuals, momentum and shared weights.

A framework's own names won't do, since they repeat, and depend on what else a process has built.
Objects are numbered in the order in which they first take part in an operation.
"""

import itertools
import threading
import weakref

from .._job import Job
from .basics import current_job


class Names:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._new_numbers = itertools.count()
        self._lock = threading.Lock()
        self.shared: set[str] = set()
        """Those whose weights the servers hold."""

    def peek(self, label: str, owner: object) -> str:
        """The name, unless owner has yet to get its number."""
        number = self._numbers.get(id(owner))
        return label if number is None else f"{label}.{number}"

    def take(self, label: str, owner: object) -> str:
        with self._lock:
            if owner is not None and id(owner) not in self._numbers:
                self._numbers[id(owner)] = next(self._new_numbers)
                weakref.finalize(owner, self._numbers.pop, id(owner)).atexit = False
        return self.peek(label, owner)


_of_jobs: weakref.WeakKeyDictionary[Job, Names] = weakref.WeakKeyDictionary()


def current_names() -> Names:
    """They start afresh with each job, in which some ranks may be new."""
    return _of_jobs.setdefault(current_job(), Names())
