"""Collectives within a machine, on their callers' threads. The simulator has their races."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from processes import Processes, run

HERE = pathlib.Path(__file__).parent
PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import bpsr

def failure(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except bpsr.Error as error:
        return error
    raise AssertionError("the call succeeded")

def total(length=4):
    return bpsr.push_pull(np.ones(length, np.float32), average=False)

bpsr.init()
rank = bpsr.rank()
for _ in range(20):
    assert total()[0] == bpsr.size()
"""
COUNTED_YIELDS = """
long yields;
int sched_yield(void) { return (int)(0 * __atomic_add_fetch(&yields, 1, __ATOMIC_RELAXED)); }
"""


def python(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def board_calls(folder):
    return json.loads((folder / "rank-0.json").read_text())["cores"][0]["board_calls"]


@pytest.fixture
def launch(bpsr_run, tmp_path):
    def ranks(code, count=2, prefix=(), **variables):
        variables["BPSR_COUNTERS_DIR"] = tmp_path
        printed = run(*prefix, bpsr_run, "-n", count, *python(code), env=variables)
        assert board_calls(tmp_path) > 0
        return printed

    return ranks


@pytest.fixture
def start_pair():
    """With no launcher, which would end the survivor before it saw a failure."""
    with Processes() as processes:
        meeting = {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": processes.reserve_port()}

        def start(code, **variables):
            variables |= {**meeting, "WORLD_SIZE": 2}
            return [processes.spawn(*python(code), env={**variables, "RANK": r}) for r in (0, 1)]

        yield start


@pytest.mark.parametrize("count", [2, 3, 5])
def test_every_collective_is_numpys_and_has_the_reactors_bits(bpsr_run, tmp_path, count):
    printed = []
    for board in (0, 1):
        folder = tmp_path / str(board)
        folder.mkdir()
        variables = {"BPSR_BOARD": board, "BPSR_COUNTERS_DIR": folder}
        command = [sys.executable, HERE / "board/collectives.py"]
        printed.append(
            sorted(run(bpsr_run, "-n", count, *command, env=variables).stdout.splitlines())
        )
        assert (board_calls(folder) > 100) == board
    assert len(printed[0]) == count
    assert printed[0] == printed[1]


def test_a_mismatch_is_explained_and_the_next_call_works(launch):
    code = """
        error = failure(total, 4 + rank)
        assert error.status == bpsr.Status.MISMATCH, error
        assert "4 float32" in str(error) and "5 float32" in str(error), error
        assert total()[0] == 2
    """
    launch(code)


def test_ranks_may_wait_late_in_any_order_or_not_at_all(launch):
    code = """
        ones = np.ones(4, np.float32)
        for step in range(30):
            names = ["a", "b"][:: 1 if rank == 0 else -1]
            handles = [bpsr.push_pull_async(ones * step, name=name) for name in names]
            assert all(handle.wait()[0] == step for handle in handles)
            if rank == step % 2:
                assert total()[0] == 2
            else:
                handle = bpsr.push_pull_async(ones, average=False)
                while not handle.done():
                    time.sleep(0.001)
        time.sleep(0.3 * rank)
        assert total()[0] == 2
    """
    launch(code)


def test_a_callers_flushing_of_subnormals_changes_no_sum_and_is_kept(launch):
    pytest.importorskip("torch")
    code = """
        import torch
        tiny = np.full(100, 3, np.uint32).view(np.float32)
        torch.set_flush_denormal(True)
        for _ in range(5):
            assert set(bpsr.push_pull(tiny, average=False).view(np.uint32)) == {6}
        assert not (tiny + tiny).view(np.uint32).any()
    """
    launch(code)


def test_more_groups_than_a_rank_has_chairs_all_work(launch):
    code = """
        for number in range(40):
            group = bpsr.new_group([1, 0], name=str(number))
            for _ in range(3):
                result = bpsr.push_pull(np.full(9, number + rank), False, group=group)
                assert result[0] == 2 * number + 1
    """
    launch(code)


def test_blocking_calls_wake_no_other_thread(launch):
    code = """
        def wakings():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            texts = [open(f"/proc/self/task/{thread}/status").read() for thread in others]
            return sum(int(text.split("\\nvoluntary")[1].split()[1]) for text in texts)

        before = wakings()
        for _ in range(5000):
            total()
        assert wakings() - before < 500
    """
    launch(code)


@pytest.mark.parametrize(("quota", "yields"), [("max", True), ("100000", False)])
def test_under_a_tight_quota_a_wait_only_sleeps(launch, tmp_path, quota, yields):
    script = f"mount -t tmpfs none /sys/fs/cgroup && echo {quota} 100000 >/sys/fs/cgroup/cpu.max"
    prefix = ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], check=False).returncode != 0 or not shutil.which("cc"):
        pytest.skip("needs a compiler, and a mount namespace in which to show a quota")
    counter = tmp_path / "yields.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", counter]
    subprocess.run(compiler, input=COUNTED_YIELDS, text=True, check=True)
    code = f"""
        import ctypes
        count = ctypes.c_long.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), "yields")
        before = count.value
        for step in range(20):
            time.sleep(0.002 * (rank == step % 2))
            total()
            bpsr.push_pull(np.ones(4), name=str(step))
        assert (count.value > before) == {yields}, count.value - before
    """
    launch(code, prefix=prefix, LD_PRELOAD=counter, OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1)


@pytest.mark.parametrize(
    ("harm", "status"), [(signal.SIGKILL, "PEER"), (signal.SIGSTOP, "PEER"), (None, "LEFT")]
)
def test_a_peer_that_goes_amid_large_calls_fails_them_by_name(start_pair, harm, status):
    code = f"""
        def work():
            x = np.ones(1 << 22, np.float32)
            for step in range(10**6):
                bpsr.push_pull(x, out=x)
                if step == 3:
                    print("working", file=sys.stderr, flush=True)
                    if rank == 1 and {harm is None}:
                        sys.exit()

        error = failure(work)
        assert error.status == bpsr.Status.{status} and "rank 1" in str(error), error
        os._exit(0)
    """
    survivor, victim = start_pair(code, BPSR_PEER_TIMEOUT=2 if harm == signal.SIGSTOP else 600)
    victim.wait_to_say("working")
    if harm is not None:
        os.kill(victim.pid, harm)
    survivor.finish()


def test_ctrl_c_interrupts_a_wait_for_a_late_rank(launch):
    code = """
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                total()
                sys.exit("the call returned")
            except KeyboardInterrupt:
                bpsr.send(np.ones(1), 1)
        else:
            bpsr.receive(np.ones(1))
            assert total()[0] == 2
        assert total()[0] == 2
    """
    launch(code)


def test_an_interrupted_call_of_two_stages_runs_on(launch):
    code = """
        if rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                bpsr.all_gather(np.ones(3))
            except KeyboardInterrupt:
                bpsr.send(np.ones(1), 1)
        else:
            bpsr.receive(np.ones(1))
            assert bpsr.all_gather(np.ones(2)).shape == (5,)
        assert total()[0] == 2
    """
    launch(code)


def test_calls_that_are_made_amid_a_blocking_one_keep_their_ways(launch):
    code = """
        strided, handles = np.ones(8)[::2], []

        def follow(*_):
            handles.append(bpsr.push_pull_async(strided, average=False, name="second"))
            if rank == 0:
                bpsr.send_async(np.ones(1), 1)

        if rank == 0:
            signal.signal(signal.SIGALRM, follow)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            bpsr.receive(np.ones(1))
        bpsr.push_pull(strided, out=strided, average=False, name="first")
        if rank == 1:
            follow()
        assert handles[0].wait()[0] == 4

        class Lazy:
            def __array__(self, *_, **__):
                handles.append(bpsr.receive_async(np.ones(1), 1 - rank, tag=1))
                return np.ones(4)

        assert bpsr.push_pull(Lazy())[0] == 1
        bpsr.send(np.ones(1), 1 - rank, tag=1)
        handles[1].wait()
    """
    launch(code)


def test_ranks_that_are_stopped_together_blame_nobody(start_pair):
    code = """
        x = np.zeros(1 << 23, np.float32)
        for step in range(100):
            bpsr.push_pull(x, out=x, timeout=1.5 if step > 2 else None)
            if step == 3:
                print("working", file=sys.stderr, flush=True)
    """
    first, second = start_pair(code)
    second.wait_to_say("working")
    for rank, number, pause in [
        (second, signal.SIGSTOP, 0.01),
        (first, signal.SIGSTOP, 2),
        (first, signal.SIGCONT, 0.01),
        (second, signal.SIGCONT, 0),
    ]:
        os.kill(rank.pid, number)
        time.sleep(pause)
    first.finish()
    second.finish()


TORCH = """
        import torch
        import torch.distributed as dist
        import bpsr.torch
        dist.init_process_group("bpsr")
        ones = torch.ones(4)
        dist.all_reduce(ones.clone())
"""


def test_a_refused_torch_call_keeps_the_ranks_in_step(launch):
    pytest.importorskip("torch")
    code = """
        failure(dist.all_reduce, ones.int() if rank else ones, dist.ReduceOp.BAND)
        sparse = ones.to_sparse()
        dist.all_reduce(sparse)
        assert sparse.to_dense()[0] == 2
    """
    launch(TORCH + code, BPSR_OP_TIMEOUT=20)


def test_destroying_a_group_waits_for_another_threads_blocking_call(launch):
    pytest.importorskip("torch")
    code = """
        time.sleep(0.5 * rank)
        thread = threading.Thread(target=dist.all_reduce, args=[ones])
        thread.start()
        while thread.is_alive() and not dist.group.WORLD.job._waits:
            time.sleep(0.001)
        dist.destroy_process_group()
        assert ones[0] == 2
    """
    launch(TORCH + code)
