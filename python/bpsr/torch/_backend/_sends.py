"""The sends that a rank waits for as it leaves a group.

A send waits for its receiver, so ranks that leave with unreceived sends to one another would all
wait out the timeout. A rank that has waited a moment therefore asks its destinations whether they
have left the group too. It asks with a send, which a rank in the same plight is there to receive.
The others need not answer: their leaving the job fails the sends to them.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

from ... import _failures
from ..._job import Group, Handle, Job
from ..._native import Error, Type

_BEFORE_ASKING_S = 1.0

# The ranks and name of each group that this rank has left, and doesn't yet answer for.
_left: weakref.WeakKeyDictionary[Job, list[tuple[Sequence[int], str]]] = weakref.WeakKeyDictionary()


def _post(group: Group, operation: str, peer: int) -> Handle[None]:
    """Its clock never starts, and its failure is nobody's concern."""
    byte = ctypes.c_uint8()
    arguments = (ctypes.addressof(byte), 1, Type.UINT8, peer, 0)
    handle = group.submit(
        operation, *arguments, finish=lambda: None, keep=byte, timeout_from_wait=True
    )
    handle.add_done_callback(lambda done: _failures.dismiss(done.failure))
    return handle


def _answer_for_groups_left(job: Job) -> None:
    for ranks, name in _left.pop(job, ()):
        group = job.group(ranks, name)
        for peer in set(range(group.size)) - {group.rank}:
            _post(group, "receive", peer)


class Sends:
    def __init__(self, job: Job, ranks: Sequence[int], name: str) -> None:
        self._job, self._for_asking = job, (ranks, f"{name}, leaving")
        self.to: dict[int, set[Handle[Any]]] = collections.defaultdict(set)
        """Those in flight, by destination."""

    def finish(self) -> list[Handle[Any]]:
        """For a rank that will post no more receives in the group. Gives the sends that were in
        flight. Any that still is goes to a rank that has left the group."""
        peers = {each: peer for peer, sends in self.to.copy().items() for each in sends.copy()}
        self.to.clear()
        _left.setdefault(self._job, []).append(self._for_asking)
        for send in peers:
            send.start_clock()
        concurrent.futures.wait(peers, _BEFORE_ASKING_S)
        if late := [send for send in peers if not send.done()]:
            answers = self._ask({peers[send] for send in late})
            for send in late:
                answer = answers.get(peers[send], send)
                concurrent.futures.wait({send, answer}, None, concurrent.futures.FIRST_COMPLETED)
                if answer.failure is not None:
                    concurrent.futures.wait([send])
        return list(peers)

    def _ask(self, peers: set[int]) -> dict[int, Handle[None]]:
        # A job that refuses these fails the sends too.
        with contextlib.suppress(Error):
            _answer_for_groups_left(self._job)
            group = self._job.group(*self._for_asking)
            return {peer: _post(group, "send", peer) for peer in peers - {group.rank}}
        return {}
