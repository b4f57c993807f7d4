"""What byteps.torch's ranks say as they end, and their status."""

import sys
import textwrap

import processes
import pytest

PRELUDE = """
import time, bpsr, torch, byteps.torch as bps
bps.init()

def settle(handle):
    while not bps.poll(handle):
        time.sleep(0.01)
    return handle

uneven = torch.ones(4 + bps.rank(), 1 + bps.rank())
"""


@pytest.fixture
def run(bpsr_run, torch_python, tmp_path):
    def run(code):
        (script := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(code))
        command = [bpsr_run, "-n", "2", "--peer-timeout=60", torch_python, script]
        return processes.run(*command, status=None, seconds=120)

    return run


@pytest.mark.parametrize(
    "code",
    [
        "settle(bps.push_pull_async_inplace(uneven, name='x')); bps.shutdown()",
        "settle(bps.grouped_allgather_async([torch.ones(1), uneven, uneven]))",
    ],
)
def test_a_handle_that_failed_unread_sets_the_status(run, code):
    ended = run(code)
    assert ended.returncode == 1 and "a failure that nobody read" in ended.stderr, ended.stderr


def test_shutdown_raises_a_failed_jobs_error(run):
    ended = run("""
        waiting = bps.allreduce_async(uneven, name=f"only {bps.rank()}")
        bpsr.barrier_async().exception()
        if bps.rank():
            bpsr.abort("bad data")
        settle(waiting)
        try:
            bps.shutdown()
        except bps.HorovodInternalError as error:
            print("raised", "bad data" in str(error), bps.is_initialized())
    """)
    assert ended.stdout.count("raised True False") == 2, ended.stdout + ended.stderr


def test_exiting_warns_of_steps_that_were_never_pulled(run):
    ended = run("""
        parameter = torch.nn.Parameter(torch.zeros(1))
        optimizer = bps.DistributedOptimizer(torch.optim.SGD([parameter]), asynchronous=True)
        parameter.grad = torch.ones(1)
        optimizer.step()
        bps.barrier()
        if bps.rank():
            optimizer.step()
    """)
    assert ended.returncode == 0 and ended.stderr.count("never pulled") == 1, ended.stderr


@pytest.mark.parametrize("ending", ["bpsr.shutdown()", "pass"])
def test_rank_0_warns_of_updates_to_arrays_that_it_never_pulled(bpsr_run, ending):
    code = f"""if True:
        import bpsr, numpy as np
        bpsr.init()
        for name in ("pulled", "lost"):
            bpsr.share_weights(np.zeros(5, "f"), name)
            if bpsr.rank():
                bpsr.update_weights(np.arange(5, dtype="f"), name)
        bpsr.barrier()
        bpsr.update_weights(np.zeros(5, "f"), "pulled")[:] = 7
        {ending}
    """
    command = [bpsr_run, "-n", "2", "--peer-timeout=60", sys.executable, "-c", code]
    ended = processes.run(*command, status=None, seconds=120)
    assert ended.returncode == 0 and "'lost' has updates" in ended.stderr, ended.stderr
