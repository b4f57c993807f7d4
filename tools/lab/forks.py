"""Forks ranks onto a lab's hosts, so that they share one import of PyTorch, which takes seconds."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import NoReturn

CLONE_NEWNET = 0x40000000
PR_SET_PDEATHSIG = 1


def _enter(parent: int, namespace: str, run: Callable[[int], None], rank: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    with open(f"/run/netns/{namespace}", "rb") as host:
        if libc.setns(host.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"rank {rank} can't enter {namespace}")
    run(rank)


def fork_ranks(namespaces: Sequence[str], run: Callable[[int], None]) -> NoReturn:
    """Calls run(rank) in each namespace. Exits when all are done or one fails; none outlives it."""
    running = {}
    for rank, namespace in enumerate(namespaces):
        arguments = os.getpid(), namespace, run, rank
        child = multiprocessing.get_context("fork").Process(target=_enter, args=arguments)
        child.start()
        running[child.sentinel] = child
    while running:
        ended = wait(list(running))[0]
        assert isinstance(ended, int)
        child = running.pop(ended)
        child.join()
        if child.exitcode != 0:
            # Not sys.exit, which would wait for the other children.
            os._exit(1)
    os._exit(0)
