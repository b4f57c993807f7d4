"""The ranks that train together, in one generation of a job."""

import collections
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ... import _current, elastic
from ..._compression_state import get_compression_state
from ..._elementwise import broadcast_async, push_pull_async
from ..._job import Group, Job
from ..._membership import barrier
from ..._native import Error, Status
from ..._objects import allgather_state
from .weights import Split, bytes_of, checksum, shard_of, split_of

_POLL_S, _POLLS_FOR_A_REPLICA = 0.1, 100

_uses: weakref.WeakKeyDictionary[Job, collections.Counter[object]] = weakref.WeakKeyDictionary()


class Entry(NamedTuple):
    """A rank's answer at a roll call."""

    is_new: bool
    has_history: bool
    position: tuple[int, int, int]
    """Its finishes, and the exchanges since then that it has applied, and that are pending."""
    steps: int
    clock: int
    replica_size: int
    replica_first: int
    terms: dict[str, Any]
    places: dict[Split, tuple[int, ...]]
    checksums: list[int]

    @property
    def seniority(self) -> tuple[int, ...]:
        """The lowest rank with the greatest has the state to go on from."""
        return (not self.is_new, self.has_history, *self.position[:2], -self.replica_first)


def _resolve(group: object) -> tuple[Group, float | None]:
    if isinstance(group, Group):
        return group, None
    if dist.is_available() and dist.is_initialized():
        from .._backend._group import communicator_of

        if (communicator := communicator_of(group or dist.group.WORLD)) is not None:
            call = communicator.named_call("DiLoCo")
            return call.group, call.timeout
    if group is not None:
        raise Error(
            f"DiLoCo's group is a {type(group).__name__} that bpsr doesn't serve; give one from "
            'bpsr.new_group, or a process group with the backend "bpsr"'
        )
    if (job := _current.peek()) is None:
        raise Error('DiLoCo needs a job; first call bpsr.init() or init_process_group("bpsr")')
    return job.world, None


class Peers:
    """group is torch's, bpsr's, or None for all ranks. Calls are in groups of this object's own."""

    def __init__(self, group: object) -> None:
        given, self.timeout = _resolve(group)
        self._job = job = given.job
        self.is_elastic = job.generation().number > 0
        if self.is_elastic and group is not None:
            raise Error("an elastic job's ranks change, so DiLoCo takes no group in one")
        uses = _uses.setdefault(job, collections.Counter())
        uses[given.ranks] += 1
        self._name = f"DiLoCo {uses[given.ranks]} of {checksum([np.array(given.ranks)]):x}"
        self.everyone = job.group(given.ranks, self._name)
        self._holders: dict[Split, Group] = {}
        self._roll: dict[int, Entry] = {}
        """By the job's ranks, the most senior first."""

    def newcomers(self) -> int:
        return self._job.generation().newcomers

    def check(self) -> None:
        """Raises if the job is regrouping, which others would wait for until the next exchange."""
        if self.is_elastic:
            # Any call would do, and this one meets no other node.
            get_compression_state("unused", group=self.everyone)

    def call_roll(self, own: Entry) -> list[Entry]:
        """Gives everyone's answers, the most senior first. Raises if their terms differ."""
        answers = allgather_state(tuple(own), "roll call", self.everyone)
        roll = dict(zip(self.everyone.ranks, map(Entry._make, answers), strict=True))
        self._roll = dict(sorted(roll.items(), key=lambda item: item[1].seniority, reverse=True))
        self._check_terms(own)
        self._await_whole_replicas(own)
        self._check_plain_job(own)
        for number, (split, place) in enumerate(own.places.items()):
            if split not in self._holders:
                ranks = [rank for rank, entry in roll.items() if entry.places.get(split) == place]
                self._holders[split] = self._job.group(ranks, f"{self._name}, split {number}")
        return list(self._roll.values())

    def _turn_away(self, reason: str) -> Error:
        if self.is_elastic:
            elastic.drop_out(reason)
        return Error(reason, Status.MISMATCH)

    def _check_terms(self, own: Entry) -> None:
        """In an elastic job only those that differ fail, and the rest then regroup."""
        first, senior = next(iter(self._roll.items()))
        for rank, entry in {self._job.rank: own}.items() if self.is_elastic else self._roll.items():
            for name in (name for name in senior.terms if entry.terms[name] != senior.terms[name]):
                raise self._turn_away(
                    f"DiLoCo's {name} is {entry.terms[name]} on rank {rank}, but "
                    f"{senior.terms[name]} on rank {first}; give every replica the same"
                )
        if any(entry.terms != own.terms for entry in self._roll.values()):
            self._await_departure()

    def _check_plain_job(self, own: Entry) -> None:
        if self.is_elastic:
            return
        without = [rank for rank, entry in self._roll.items() if not entry.has_history]
        if 0 < len(without) < len(self._roll):
            text = f"rank {without[0]} has not loaded DiLoCo's state; load one on every rank"
            raise Error(text, Status.MISMATCH)
        if own.is_new and 1 < own.replica_size == len(self._roll) and self.everyone.rank == 0:
            warnings.warn(
                "DDP or FSDP2 makes all of DiLoCo's ranks one replica, so every step waits for the "
                "network; pass the model unwrapped, or wrap it over each site's own ranks",
                stacklevel=1,
            )

    def _await_departure(self) -> None:
        """Raises when a rank that is being turned away has gone."""
        barrier(name="departure", group=self.everyone)

    def _await_whole_replicas(self, own: Entry) -> None:
        """Part of a replica can't step, so the others would never get to admit the rest of it."""
        parts = (Fraction(entry.is_new, entry.replica_size) for entry in self._roll.values())
        if self.is_elastic and sum(parts, Fraction()).denominator > 1:
            for _ in range(_POLLS_FOR_A_REPLICA):
                elastic.admit()
                time.sleep(_POLL_S)
            if own.is_new and own.replica_size > 1:
                raise self._turn_away(f"not all {own.replica_size} ranks of its replica came")
            self._await_departure()

    def holding(self, split: Split) -> Group:
        """The ranks that have the same shard as this one."""
        return self._holders[split]

    def entries_of(self, split: Split) -> list[Entry]:
        return [self._roll[rank] for rank in self._holders[split].ranks]

    def senior_of(self, split: Split) -> int:
        """In the numbers of holding(split)."""
        ranks = self._holders[split].ranks
        return ranks.index(next(rank for rank in self._roll if rank in ranks))

    def level(self, tensors: Sequence[Tensor], *, averages: bool, takes: bool) -> None:
        """Gives those that differ the senior's values or, if they have one, their mean."""
        sums = [checksum([bytes_of(each)]) for each in tensors]
        answers = allgather_state(sums, "checksums", self.everyone)
        by_rank: Mapping[int, list[int]] = dict(zip(self.everyone.ranks, answers, strict=True))
        started = []
        for at, tensor in enumerate(tensors):
            shard, split = shard_of(tensor), split_of(tensor)
            group = self.holding(split)
            if all(by_rank[rank][at] == sums[at] for rank in group.ranks):
                continue
            if averages and shard.is_floating_point():
                values = shard.to("cpu", torch.float64).reshape(-1).numpy()
                handle = push_pull_async(values, name="level", group=group, timeout=self.timeout)
                started.append((shard, handle, torch.float64))
            else:
                values, root = bytes_of(tensor), self.senior_of(split)
                handle = broadcast_async(
                    values, root, out=values, name="level", group=group, timeout=self.timeout
                )
                started.append((shard, handle, shard.dtype))
        for shard, handle, dtype in started:
            result = torch.from_numpy(handle.wait())
            if takes:
                shard.copy_(result.view(dtype).view(shard.shape))
