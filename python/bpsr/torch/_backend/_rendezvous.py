"""Carries the messages of bpsr_rendezvous_create(3) through torch's store.

The store may hold keys from before a restart or an earlier init, even of a meeting that broke
off. So each rank knocks under a fresh nonce and reads only the answer to that nonce, and rank 0
believes only introductions under its own.
"""

import ctypes
import math
import secrets
import time
from collections.abc import Callable, Iterator

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from ... import _native
from ..._job import Job, finish_shutdowns
from ..._native import RENDEZVOUS_BYTES, Error, Status, call, check

# Rank 0 leaves a job last. If its store's server ended then, ranks that had gone on to another
# init at the same port would lose their new connections.
_last_tcp_store: TCPStore | None = None


class _Meeting:
    def __init__(self, store: Store, timeout: float) -> None:
        self._store = PrefixStore("bpsr", store)
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._nonce = secrets.token_hex(16)

    def _put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type, unused-ignore]

    def _peek(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def _polls(self, missing: Callable[[], str]) -> Iterator[None]:
        """The store's own wait is deaf to Ctrl-C, and can't watch for a key to change."""
        pause = 0.001
        while True:
            yield
            if time.monotonic() > self._deadline:
                raise Error(
                    f"{missing()} did not reach init_process_group within {self._timeout:g} s; "
                    "check that every rank has started, with the same store and backend",
                    Status.TIMEOUT,
                )
            time.sleep(pause)
            pause = min(pause * 1.5, 0.1)

    def _take(self, key: str) -> bytes:
        polls = self._polls(lambda: "rank 0, or a rank that it waits for,")
        return next(value for _ in polls if (value := self._peek(key)) is not None)

    def introduce(self, rank: int, introduction: bytes) -> bytes:
        """Gives the rank's invitation."""
        self._put(f"knock/{rank}", self._nonce.encode())
        hosts = self._take(f"answer/{self._nonce}").decode(errors="replace")
        self._put(f"{hosts}/introduction/{rank}", introduction)
        return _fitted(self._take(f"{hosts}/invitation/{rank}"))

    def collect(self, own: bytes, size: int) -> bytes:
        """Gives all the ranks' introductions."""
        introductions = {0: own}
        answered: set[bytes] = set()
        waiting = list(range(1, size))
        for _ in self._polls(lambda: f"ranks {waiting[:16]}"):
            for rank in waiting:
                if introduction := self._peek(f"{self._nonce}/introduction/{rank}"):
                    introductions[rank] = _fitted(introduction)
                elif (knock := self._peek(f"knock/{rank}")) and knock not in answered:
                    self._put(f"answer/{knock.decode(errors='replace')}", self._nonce.encode())
                    answered.add(knock)
            waiting[:] = [rank for rank in waiting if rank not in introductions]
            if not waiting:
                break
        return b"".join(introductions[rank] for rank in range(size))

    def invite(self, invitations: bytes) -> None:
        for rank, start in enumerate(range(0, len(invitations), RENDEZVOUS_BYTES)):
            if rank != 0:
                invitation = invitations[start : start + RENDEZVOUS_BYTES]
                self._put(f"{self._nonce}/invitation/{rank}", invitation)


def _fitted(message: bytes) -> bytes:
    """The library reads that many bytes, whatever the store held."""
    return message[:RENDEZVOUS_BYTES].ljust(RENDEZVOUS_BYTES, b"\0")


def _tcp_store(store: Store) -> TCPStore | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None


def join(store: Store, rank: int, size: int, timeout: float, *, may_use_daemons: bool) -> Job:
    """timeout is for all of it, in seconds. The daemons are for a job of all the ranks."""
    global _last_tcp_store
    finish_shutdowns()
    meeting, tcp_store = _Meeting(store, timeout), _tcp_store(store)
    config = _native.config({"BPSR_JOB_NONCE": "torch"}, rank=rank, size=size)
    options = _native.RendezvousOptions(
        struct_size=ctypes.sizeof(_native.RendezvousOptions),
        store_host=None if tcp_store is None else _native.encode(tcp_store.host),
        timeout_ms=max(1, math.ceil(min(timeout * 1e3, 2**32 - 1))),
        is_subset=not may_use_daemons,
    )
    rendezvous, job = ctypes.c_void_p(), ctypes.c_void_p()
    introduction = ctypes.create_string_buffer(RENDEZVOUS_BYTES)
    try:
        check(call["rendezvous_create"](rendezvous, config, options, introduction))
        if rank == 0:
            introductions = meeting.collect(introduction.raw, size)
            _last_tcp_store = tcp_store
            invitations = ctypes.create_string_buffer(len(introductions))
            try:
                check(call["rendezvous_host"](rendezvous, job, introductions, invitations))
            finally:
                meeting.invite(invitations.raw)
        else:
            invitation = meeting.introduce(rank, introduction.raw)
            _last_tcp_store = tcp_store
            check(call["rendezvous_join"](rendezvous, job, invitation))
    except BaseException:
        call["shutdown"](job)
        raise
    finally:
        call["rendezvous_destroy"](rendezvous)
    return Job._adopt(job)
