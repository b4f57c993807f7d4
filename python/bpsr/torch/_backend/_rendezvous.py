"""Assembles a job through torch's store.

The store may hold keys from before a restart or an earlier init, even of a meeting that broke
off. So each rank greets under a fresh nonce and reads only the answer to that nonce, and rank 0
believes only replies that quote its own. That one also names the job at its scheduler.
"""

import contextlib
import json
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from ..._job import Job
from ..._native import Error, Status
from . import _address

# Rank 0 leaves a job last. If its store's server ended then, ranks that had gone on to another
# init at the same port would lose their new connections.
_last_tcp_store: TCPStore | None = None


class _Meeting:
    def __init__(self, store: Store, timeout: float) -> None:
        self._store = PrefixStore("bpsr", store)
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def put(self, key: str, value: object) -> None:
        self._store.set(key, json.dumps(value))

    def peek(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def polls(self, missing: Callable[[], str]) -> Iterator[None]:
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

    def take(self, key: str) -> Any:
        polls = self.polls(lambda: "rank 0, or a rank that it waits for,")
        return next(value for _ in polls if (value := self.peek(key)) is not None)

    def reply(self, rank: int, view: dict[str, Any]) -> str:
        """Gives rank 0's nonce."""
        own = secrets.token_hex(16)
        self.put(f"greeting/{rank}", own)
        nonce: str = self.take(f"answer/{own}")
        self.put(f"{nonce}/view/{rank}", view)
        return nonce

    def collect(self, nonce: str, size: int) -> list[dict[str, Any]]:
        """Gives the other ranks' views."""
        views: dict[int, dict[str, Any]] = {}
        answered = {None}
        waiting = list(range(1, size))
        for _ in self.polls(lambda: f"ranks {waiting[:16]}"):
            for rank in waiting:
                if view := self.peek(f"{nonce}/view/{rank}"):
                    views[rank] = view
                elif (greeting := self.peek(f"greeting/{rank}")) not in answered:
                    self.put(f"answer/{greeting}", nonce)
                    answered.add(greeting)
            waiting[:] = [rank for rank in waiting if rank not in views]
            if not waiting:
                break
        return [views[rank] for rank in sorted(views)]


def _tcp_store(store: Store) -> TCPStore | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None


def _setting(name: str) -> str:
    """Trimmed as the library trims it."""
    return os.environ.get(name, "").strip().strip("\"'")


def _claims_other_machines() -> bool:
    """Whether this rank's launcher counts several machines, even if they share a host."""
    return (
        _setting("DMLC_NUM_WORKER") not in ("", "1")
        or _setting("DMLC_WORKER_ID") not in ("", "0")
        or _setting("LOCAL_WORLD_SIZE") not in ("", _setting("WORLD_SIZE"))
    )


def _uses_daemons(views: list[dict[str, Any]]) -> bool:
    if not _setting("DMLC_PS_ROOT_URI"):
        return False
    forced = _setting("BYTEPS_FORCE_DISTRIBUTED").lower()
    if forced not in ("", "0", "false", "no", "n", "off"):
        return True
    if len(views) > 1 and any(v["claims_others"] or v["host"] != views[0]["host"] for v in views):
        return True
    warnings.warn(
        "bpsr ignores DMLC_PS_ROOT_URI in a job of one machine; set BYTEPS_FORCE_DISTRIBUTED=1 to "
        "use its scheduler and servers anyway",
        stacklevel=1,
    )
    return False


def _scheduler_host(views: list[dict[str, Any]], store_host: str | None) -> str:
    others = [view for view in views if view["host"] != views[0]["host"]]
    if not others:
        return "127.0.0.1"
    return _address.reachable(store_host, [view["store"] for view in others if view["store"]])


def _unless_given(token: str | None) -> str | None:
    """Anyone who reaches the store can write to it, so its token never replaces the user's."""
    return None if _setting("BPSR_TOKEN") or _setting("BPSR_TOKEN_FILE") else token


def join(store: Store, rank: int, size: int, timeout: float, *, may_use_daemons: bool) -> Job:
    global _last_tcp_store
    tcp_store = _tcp_store(store)
    store_host = None if tcp_store is None else tcp_store.host
    view = {
        "host": _address.host_identity(),
        "store": _address.resolve(store_host),
        "claims_others": _claims_other_machines(),
    }
    meeting = _Meeting(store, timeout)
    with contextlib.ExitStack() as reservation:
        plan: dict[str, Any]
        if rank != 0:
            nonce = meeting.reply(rank, view)
            plan = meeting.take(f"{nonce}/plan")
        else:
            nonce = secrets.token_hex(16)
            views = [view, *meeting.collect(nonce, size)]
            plan = {}
            if not (may_use_daemons and _uses_daemons(views)):
                host = _scheduler_host(views, store_host)
                address = reservation.enter_context(_address.reserve_port(host))
                plan = {"address": address, "token": _unless_given(secrets.token_hex(32))}
            meeting.put(f"{nonce}/plan", plan)
        _last_tcp_store = tcp_store
        name = {"BPSR_JOB_NONCE": f"torch-{nonce}"}
        if "address" not in plan:
            return Job(rank=rank, size=size, external_scheduler=True, settings=name)
        return Job(
            rank=rank,
            size=size,
            address=plan["address"],
            token=_unless_given(plan["token"]),
            settings={"DMLC_NUM_SERVER": 0, **name},
        )
