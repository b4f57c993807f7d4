"""Horovod's subsets of ranks."""

import itertools
import operator
from collections.abc import Iterable

from ..._frameworks.basics import current_job as current_job
from ..._frameworks.basics import place
from ..._job import Group


class ProcessSet:
    """Some ranks, in ascending order. Give it to init or add_process_set before using it."""

    __module__ = "byteps.torch"

    def __init__(self, ranks: Iterable[int]) -> None:
        self._ranks = sorted(operator.index(rank) for rank in ranks)
        self.process_set_id: int | None = None
        self._group: Group | None = None

    @property
    def ranks(self) -> list[int]:
        return list(self._ranks)

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def included(self) -> bool | None:
        return None if self.process_set_id is None else place().rank in self.ranks

    def rank(self) -> int | None:
        """This process's place in the set, or -1 if it is not a member."""
        if self.process_set_id is None:
            return None
        return self.ranks.index(place().rank) if self.included() else -1

    def group(self) -> Group:
        job = current_job()
        if self.process_set_id is None:
            raise ValueError(f"{self} is not registered; pass it to add_process_set() first")
        if self._group is None or self._group.job is not job:
            if not self.included():
                raise ValueError(
                    f"rank {job.rank} is not in {self}; make the call only where included() is true"
                )
            self._group = job.group(self.ranks, "byteps")
        return self._group

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_group": None}

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self._ranks})"


class _AllRanks(ProcessSet):
    def __init__(self) -> None:
        super().__init__(())
        self.process_set_id = 0

    @property
    def ranks(self) -> list[int]:
        return list(range(place().size))

    def group(self) -> Group:
        return current_job().world

    def __repr__(self) -> str:
        return "global_process_set"


global_process_set: ProcessSet = _AllRanks()

_registered: list[ProcessSet] = []
_numbers = itertools.count(1)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. Every member must, and nobody waits."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    ranks, size = process_set.ranks, current_job().size
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= size:
        raise ValueError(f"the ranks are {ranks}; give distinct ranks from 0 to {size - 1}")
    for other in (global_process_set, *_registered):
        if other.ranks == ranks:
            raise ValueError(f"{other} has the same ranks; use that set")
    process_set.process_set_id = next(_numbers)
    _registered.append(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Gives False for the global set, and for one that is not registered."""
    if process_set not in _registered:
        return False
    _registered.remove(process_set)
    process_set.process_set_id = process_set._group = None
    return True


def remove_all() -> None:
    for process_set in list(_registered):
        remove_process_set(process_set)


def place_of_root(group: Group, root_rank: int) -> int:
    """Horovod's roots are global ranks even within a set, but a group has its own numbers."""
    if root_rank not in group.ranks:
        raise ValueError(
            f"root_rank is {root_rank!r}; give the global rank of one of the {group.size} ranks "
            "that take part"
        )
    return group.ranks.index(root_rank)
