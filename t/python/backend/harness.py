"""Runs a script's check_ functions on several ranks, and records each one's outcome in a folder.

Importing torch takes seconds, so the ranks are forked from one process that has.
"""

import contextlib
import ctypes
import datetime
import faulthandler
import gc
import os
import pathlib
import signal
import sys
import traceback

import bpsr.torch
import pytest
import torch
import torch.distributed as dist
from bpsr.torch._backend import _adapter
from processes import wait_until

IS_DISPATCHED = hasattr(dist, "BackendBase") and not os.environ.get("TEST_TORCH_ADAPTER")
FOLDER = pathlib.Path(sys.argv[1])
PATIENCE = datetime.timedelta(seconds=60)
PR_SET_PDEATHSIG = 1

# It is slow to load, of no use on a CPU, and reports frozen objects as leaks.
sys.modules.setdefault("triton", None)

if not IS_DISPATCHED:
    plugins = dist.Backend._plugins
    plugins["BPSR"] = plugins["BPSR"]._replace(creator_fn=_adapter.create)


def checks_of(namespace):
    wanted = sys.argv[2:]
    found = [check for name, check in namespace.items() if name.startswith("check_")]
    return [check for check in found if not wanted or check.__name__ in wanted]


@contextlib.contextmanager
def recording(check, rank):
    outcome = FOLDER / f"{check.__name__}.{rank}"
    outcome.write_text("it never ended")
    try:
        yield
    except pytest.skip.Exception as skip:
        outcome.write_text(f"skipped: {skip.msg}")
    except (Exception, pytest.fail.Exception):
        outcome.write_text(traceback.format_exc())
    else:
        outcome.write_text("passed")


def fork_ranks(size, body):
    """Gives the exit codes. The ranks end as any Python program does, exit handlers and all."""
    # Otherwise each rank spends a second at exit collecting torch's modules.
    gc.freeze()
    children = []
    for rank in range(size):
        if (child := os.fork()) == 0:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            faulthandler.dump_traceback_later(4 * PATIENCE.total_seconds(), exit=True)
            torch.set_num_threads(1)
            body(rank)
            sys.exit(0)
        children.append(child)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def init(rank, size, name, backend="bpsr", timeout=PATIENCE):
    method = f"file://{FOLDER}/store-{name}"
    dist.init_process_group(backend, method, timeout, size, rank)


def needs_the_dispatcher():
    if not IS_DISPATCHED:
        pytest.skip("this torch has no BackendBase")


def until(condition):
    wait_until(condition, "a condition", PATIENCE.total_seconds())


def moved_bytes():
    return bpsr._current.get().info().operation_bytes


def run_together(namespace, size):
    """All checks in one job. Each gets a new group of bpsr's and one of Gloo's."""

    def body(rank):
        init(rank, size, "together")
        assert isinstance(dist.group.WORLD, _adapter.ProcessGroup) != IS_DISPATCHED
        for check in checks_of(namespace):
            groups = [dist.new_group(backend=name, timeout=PATIENCE) for name in ("bpsr", "gloo")]
            with recording(check, rank):
                check(*groups)
        dist.barrier()
        dist.destroy_process_group()

    sys.exit(any(fork_ranks(size, body)))


def run_apart(namespace, size):
    """Each check in processes of its own, which must exit with its exit_codes, or else 0."""
    for check in checks_of(namespace):

        def body(rank, check=check):
            with recording(check, rank):
                check(rank)

        codes = fork_ranks(size, body)
        expected = getattr(check, "exit_codes", [0] * size)
        for rank in range(size):
            if codes[rank] != expected[rank]:
                (FOLDER / f"{check.__name__}.{rank}").write_text(f"it exited with {codes[rank]}")
            elif codes[rank] != 0:
                (FOLDER / f"{check.__name__}.{rank}").write_text("passed")


def against_gloo(ours, gloo, run, at_least, **tolerances):
    """run(group) must give the same on both, and only ours may move bytes through bpsr."""
    torch.manual_seed(dist.get_rank())
    before = moved_bytes()
    expected = run(gloo)
    assert moved_bytes() == before
    torch.manual_seed(dist.get_rank())
    actual = run(ours)
    assert moved_bytes() - before >= at_least
    torch.testing.assert_close(actual, expected, **tolerances)
    return actual
