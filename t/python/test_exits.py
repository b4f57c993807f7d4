"""How a rank ends: failures that nobody read, and errors that must not wait for the peers.

Rank 0 hosts the scheduler and a server. No launcher runs, which would end the survivors.
"""

import secrets
import subprocess
import sys
import textwrap

import pytest

UNREAD = "a failure that nobody read"
PRELUDE = """
import atexit, concurrent.futures, ctypes, os, sys, threading, time
from sys import exit as die
import numpy as np
import bpsr
rank = int(os.environ["DMLC_WORKER_ID"])

def settled(handle):
    concurrent.futures.wait([handle])
    return handle

def mismatch():
    return bpsr.push_pull_async(np.ones(4 + rank))

def failure(call):
    try:
        call()
    except bpsr.Error as error:
        return error
    raise AssertionError("the call succeeded")
"""
JOIN = "bpsr.init(rank=rank, size=2, address=os.environ['ADDRESS'])\n"
TORCH = """
import torch, torch.distributed as dist, bpsr.torch
dist.init_process_group("bpsr", "tcp://" + os.environ["ADDRESS"], rank=rank, world_size=2)

def mismatch():
    return dist.all_reduce(torch.ones(4 + rank), async_op=True)

def caught(call):
    try:
        call()
    except RuntimeError as error:
        return error
    raise AssertionError("the call succeeded")
"""


@pytest.fixture
def start(processes, tmp_path):
    """Starts a rank for each text, or two for one."""
    address = f"127.0.0.1:{processes.reserve_port()}"
    processes.settings |= {"ADDRESS": address, "BPSR_TOKEN": secrets.token_hex(16)}

    def start(*codes, python=sys.executable, join=JOIN):
        for rank, code in enumerate(codes * (2 // len(codes))):
            script = tmp_path / f"rank{rank}.py"
            script.write_text(PRELUDE + join + textwrap.dedent(code))
            processes.spawn(python, script, env={"DMLC_WORKER_ID": rank}, stderr=subprocess.STDOUT)
        return processes.nodes

    return start


def ends(process, status):
    return process.finish(status).stdout


@pytest.mark.parametrize(
    "code",
    [
        "mismatch()",
        "mismatch(); bpsr.shutdown()",
        "settled(mismatch()); bpsr.barrier(); sys.exit(0)",
        "bpsr.all_gather_async(np.ones((2, 2 + rank)))",
        "mismatch().add_done_callback(lambda handle: handle.result())",
        "failure(mismatch().wait); mismatch()",
    ],
)
def test_an_unread_failure_is_printed_and_fails_the_process(start, code):
    for process in start(code):
        assert ends(process, 1).count(UNREAD) == 1


def test_an_unread_failure_loses_no_output_and_no_exit_hook(start, tmp_path):
    early = "atexit.register(print, 'the last hook')\n"
    code = """
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"c%d" % rank, b"w")))
        file = open(f"python{rank}", "w")
        file.write("from Python")
        print("buffered")
        settled(mismatch())
        bpsr.barrier_async().exception()
        sys.exit(7 * rank)
    """
    first, second = start(code, join=early + JOIN)
    output = ends(first, 1)
    assert "buffered" in output and "the last hook" in output and "5 float64" in output
    assert (tmp_path / "c0").read_text() == "from C"
    assert (tmp_path / "python0").read_text() == "from Python"
    assert UNREAD in ends(second, 7)


def test_failures_that_were_read_and_calls_that_succeed_unread_are_no_failure(start):
    code = """
        failure(mismatch().wait)
        assert mismatch().exception()
        mismatch().add_done_callback(lambda handle: handle.exception())
        failure(lambda: bpsr.all_gather(np.ones((2, 2 + rank))))
        failure(lambda: bpsr.push_pull(object() if rank else 1))
        bpsr.push_pull_async(np.ones(1 << 20))
        bpsr.all_gather_async(np.ones(rank))
    """
    for process in start(code):
        assert UNREAD not in ends(process, 0)


def test_only_exit_counts_an_unmatched_call_as_a_failure(start):
    unmatched = "bpsr.receive_async(np.ones(1)); bpsr.barrier_async(name=f'only {rank}')\n"
    exiting, leaving = start(unmatched, unmatched + "bpsr.shutdown()")
    output = ends(exiting, 1)
    assert output.count(UNREAD) == 1 and "only 0" in output
    ends(leaving, 0)


@pytest.mark.parametrize(
    "code, status, unread",
    [
        ("", 1, True),
        ("atexit.register(bpsr.shutdown)", 1, True),
        ("failure(lambda: bpsr.push_pull(object()))", 1, True),
        ("assert 'bad data' in str(failure(bpsr.shutdown))", 0, False),
        ("failure(handles[0].wait); failure(bpsr.shutdown); bpsr.shutdown()", 0, False),
        ("failure(handles[1].wait)", 0, False),
        ("failure(bpsr.barrier)", 0, False),
        ("try: sys.exit(3)\nfinally: bpsr.shutdown()", 3, True),
    ],
)
def test_a_failed_job_is_one_failure_which_shutdown_raises(start, code, status, unread):
    waiting = "handles = [bpsr.barrier_async(name=name) for name in 'ab']; bpsr.barrier_async()\n"
    waiting += "concurrent.futures.wait(handles)\n"
    survivor, culprit = start(waiting + code, "bpsr.barrier(); bpsr.abort('bad data')")
    output = ends(survivor, status)
    assert output.count(UNREAD) == unread and "Traceback" not in output
    ends(culprit, 0)


def test_a_call_that_was_held_back_does_not_hide_the_jobs_failure(start):
    code = """
        x = np.ones(8)
        handles = [bpsr.push_pull_async(x[::2], out=x[::2], name="never") for _ in range(3)]
        bpsr.barrier_async()
        concurrent.futures.wait(handles)
    """
    survivor, _ = start(code, "bpsr.barrier(); bpsr.abort('bad data')")
    assert ends(survivor, 1).count(UNREAD) == 1


def test_a_job_that_fails_after_a_ranks_last_call_fails_that_rank(start):
    host, _ = start("bpsr.barrier_async()", "bpsr.barrier(); sys.exit('too late')")
    assert "too late" in ends(host, 1).split(UNREAD)[1]


def test_a_forked_worker_of_multiprocessing_reports_too(start):
    code = f"""
        import multiprocessing
        def work():
            {JOIN.strip()}
            mismatch()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode + 10)
    """
    for process in start(code, join=""):
        assert UNREAD in ends(process, 11)


def test_a_workers_own_fork_waits_for_none_of_its_work(start):
    """As a DataLoader's worker, in a rank that multiprocessing has started."""
    code = f"""
        import multiprocessing
        def forked(target):
            worker = multiprocessing.get_context("fork").Process(target=target)
            worker.start()
            worker.join()
        def work():
            {JOIN.strip()}
            bpsr._ending.finish_at_exit(lambda: print("finishing", flush=True))
            forked(int)
        forked(work)
    """
    for process in start(code, join=""):
        assert ends(process, 0).count("finishing") == 1


# It stays in the job until the test has seen rank 0 end.
BUSY = "bpsr.barrier_async(); sys.stdin.read(); print('heard', failure(bpsr.barrier))"


@pytest.mark.parametrize(
    "code, status, reason",
    [
        ("sys.exit(1)", 1, "SystemExit: 1"),
        ("die('no data')", 1, "no data"),
        ("raise SystemExit(2)", 2, "SystemExit: 2"),
        ("raise KeyboardInterrupt", -2, "KeyboardInterrupt"),
        ("try: {}['no data']\nfinally: bpsr.shutdown()", 1, "no data"),
        ("try: 1 / 0\nexcept Exception: bpsr.shutdown(); sys.exit(4)", 4, "SystemExit: 4"),
        ("try: 1 / 0\nfinally:\n bpsr.shutdown(); time.sleep(2.5)", 1, "left|status 1"),
        ("atexit.register(bpsr.shutdown); sys.exit(5)", 5, "SystemExit: 5"),
        (
            "concurrent.futures.ThreadPoolExecutor().submit(bpsr.barrier, name='never'); 1 / 0",
            1,
            "ZeroDivisionError",
        ),
    ],
)
def test_a_host_that_ends_with_an_error_ends_at_once(start, code, status, reason):
    host, other = start("bpsr.barrier()\n" + code, BUSY)
    assert UNREAD not in ends(host, status)
    heard = ends(other, 0).split("heard")[1]
    assert any(each in heard for each in reason.split("|")), heard


@pytest.mark.parametrize(
    "code, reason",
    [
        ("libc.exit(3)", "exited with status 3"),
        ("libc['__cxa_atexit'](c['shutdown'], job, None); libc.exit(3)", "exited with status 3"),
        ("c['abort'](job, b'no data'); c['shutdown'](job); os._exit(3)", "no data"),
    ],
)
def test_a_host_that_ends_with_an_error_in_c_ends_at_once(start, code, reason):
    c = "libc, c, job = ctypes.CDLL(None), bpsr._native.call, bpsr._current.get()._pointer\n"
    host, other = start("bpsr.barrier()\n" + c + code, BUSY)
    ends(host, 3)
    assert reason in ends(other, 0).split("heard")[1]


@pytest.mark.parametrize(
    "code",
    [
        "sys.exit(0)",
        "try: sys.exit(1)\nexcept SystemExit as exit: assert exit.code == 1",
        "try: sys.exit()\nfinally: bpsr.shutdown()",
        "try: 1 / 0\nexcept Exception: bpsr.shutdown()",
    ],
)
def test_a_host_that_ends_well_serves_on(start, code):
    other = """
        assert failure(bpsr.barrier).status == bpsr.Status.LEFT
        assert bpsr.push_pull(2, group=bpsr.new_group([1])) == 2
        bpsr.shutdown()
    """
    for process in start(code, other):
        ends(process, 0)


def test_init_may_follow_a_shutdown_in_an_except_block(start):
    code = "try: 1 / 0\nexcept Exception: bpsr.shutdown()\n" + JOIN + "bpsr.barrier()"
    for process in start(code):
        ends(process, 0)


def test_torchs_unread_failures(start, torch_python):
    code = """
        mismatch()
        mismatch().get_future()
        mismatch().get_future().then(lambda future: future.value())
        dist.all_reduce(torch.ones(3 + rank).to_sparse(), async_op=True)
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(lambda _: mismatch().get_future() and None)
        weight.sum().backward()
        dist.destroy_process_group()
    """
    for process in start(code, python=torch_python, join=TORCH):
        assert ends(process, 1).count(UNREAD) == 5


def test_torchs_ways_to_read_a_failure(start, torch_python):
    code = """
        caught(mismatch().wait)
        caught(mismatch().get_future().wait)
        caught(mismatch().get_future().then(lambda future: future.value()).wait)
        caught(lambda: torch.futures.wait_all([mismatch().get_future()]))
        mismatch().get_future().then(lambda future: caught(future.value)).wait()
        work = mismatch()
        work.get_future()
        caught(work.wait)
        for hook in (None, default_hooks.allreduce_hook):
            model = torch.nn.parallel.DistributedDataParallel(
                torch.nn.Linear(2, 2 + rank), init_sync=False
            )
            if hook:
                model.register_comm_hook(None, hook)
            caught(model(torch.ones(2)).sum().backward)
        dist.destroy_process_group()
    """
    join = TORCH + "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks\n"
    for process in start(code, python=torch_python, join=join):
        assert UNREAD not in ends(process, 0)


def test_a_wait_reads_a_failure_that_its_future_notes_late(start, torch_python):
    code = """
        import time
        from bpsr.torch._backend._futures import Future
        fail = Future._fail
        Future._fail = lambda *arguments: (time.sleep(0.2), fail(*arguments))
        dist.barrier()
        time.sleep(0.1 * rank)
        work = mismatch()
        future = work.get_future()
        caught(work.wait)
        future.done()
        dist.destroy_process_group()
    """
    for process in start(code, python=torch_python, join=TORCH):
        assert UNREAD not in ends(process, 0)


def test_a_failure_that_its_future_notes_during_the_exit_is_printed_once(start, torch_python):
    code = """
        from bpsr.torch._backend._futures import Future
        fail = Future._fail
        Future._fail = lambda *arguments: (time.sleep(0.5), fail(*arguments))
        dist.barrier()
        time.sleep(0.1 * rank)
        mismatch().get_future()
        dist.destroy_process_group()
    """
    for process in start(code, python=torch_python, join=TORCH):
        assert ends(process, 1).count(UNREAD) == 1


def test_the_host_of_torchs_store_ends_at_once_through_destroy(start, torch_python):
    code = """
        dist.barrier()
        dist.barrier(dist.new_group(), async_op=True)
        try: sys.exit('no data')
        finally: dist.destroy_process_group()
    """
    busy = "dist.barrier(async_op=True); sys.stdin.read(); dist.destroy_process_group()"
    host, other = start(code, busy, python=torch_python, join=TORCH)
    ends(host, 1)
    assert "no data" in ends(other, 1).split(UNREAD)[1]
