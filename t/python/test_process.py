"""How a Python process lives with its job: threads, Ctrl-C, exits and forks."""

import secrets
import signal
import sys
import textwrap

import pytest
from processes import Processes, run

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

def interrupted(call):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        call()
    except KeyboardInterrupt:
        return True
"""


class Cluster(Processes):
    """Nodes with no launcher, which would end the survivors of a failure before they saw it."""

    def __init__(self, programs):
        super().__init__()
        self._programs = programs
        self.use_scheduler(machines=2, servers=1)
        self.settings |= {
            "BPSR_TOKEN": secrets.token_hex(16),
            "BPSR_EMBED_SERVER": 0,
            # Past the tests' own limit, so that only a closed socket can reveal a death.
            "BPSR_PEER_TIMEOUT": 600,
        }

    def daemons(self):
        return [self.spawn(self._programs / name) for name in ("bpsr-sched", "bpsr-server")]

    def rank(self, rank, code):
        return self.spawn(*python(code), env={"DMLC_ROLE": "worker", "DMLC_WORKER_ID": rank})


@pytest.fixture
def cluster(bpsr_run):
    with Cluster(bpsr_run.parent) as made:
        yield made


def python(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def launch(bpsr_run, code):
    run(bpsr_run, "-n", "2", *python(code))


def test_a_wait_lets_threads_run_and_ctrl_c_interrupts_it(bpsr_run):
    code = """
        bpsr.init()
        if bpsr.rank() == 0:
            # Only a thread that runs during the wait can bring the peer to the barrier.
            threading.Timer(0.1, bpsr.send, ([0], 1)).start()
            bpsr.barrier()
            handle = bpsr.push_pull_async([3.0])
            assert interrupted(handle.wait)
            bpsr.send([0], 1)
            assert handle.wait() == [4.0]
        else:
            bpsr.receive(np.zeros(1, int))
            bpsr.barrier()
            bpsr.receive(np.zeros(1, int))
            bpsr.push_pull([5.0])
    """
    launch(bpsr_run, code)


def test_a_callback_that_waits_is_refused(bpsr_run):
    code = """
        bpsr.init()
        if bpsr.rank() == 0:
            errors, later = [], bpsr.barrier_async(name="later")
            bpsr.barrier_async().add_done_callback(lambda _: errors.append(failure(later.wait)))
            bpsr.send([0], 1)
            bpsr.receive(np.zeros(1, int))
            while not errors:
                time.sleep(0.01)
            assert "callback" in str(errors[0])
            bpsr.send([0], 1)
            later.wait()
        else:
            bpsr.receive(np.zeros(1, int))
            bpsr.barrier()
            bpsr.send([0], 0)
            bpsr.receive(np.zeros(1, int))
            bpsr.barrier(name="later")
    """
    launch(bpsr_run, code)


def test_an_exit_in_a_callback_fails_the_job(cluster):
    cluster.daemons()
    cluster.rank(1, "bpsr.init()\nbpsr.receive(bytearray(1))\nbpsr.barrier()\nsys.stdin.read()")
    code = """
        bpsr.init()
        never = bpsr.barrier_async(name="never")
        bpsr.barrier_async().add_done_callback(sys.exit)
        bpsr.send_async(b"x", 1)
        assert "SystemExit" in str(failure(never.wait))
    """
    cluster.rank(0, code).finish()


def test_a_cancelled_operations_callback_may_shut_down(cluster):
    cluster.daemons()
    cluster.rank(1, "bpsr.init()\nsys.stdin.read()")
    code = """
        bpsr.init()
        bpsr.barrier_async().add_done_callback(lambda _: bpsr.shutdown())
        bpsr.shutdown()
    """
    cluster.rank(0, code).finish()


def test_a_signal_handler_may_shut_down_in_the_middle_of_a_call(cluster):
    code = """
        bpsr.init(rank=0, size=1)
        barrier = bpsr._native.call["barrier"]
        signal.signal(signal.SIGTERM, lambda *_: bpsr.shutdown())

        def signalled(*arguments):
            signal.raise_signal(signal.SIGTERM)
            return barrier(*arguments)

        bpsr._native.call["barrier"] = signalled
        assert "NULL" in str(failure(bpsr.barrier))
    """
    cluster.rank(0, code).finish()


def test_ctrl_c_cancels_init(cluster):
    code = """
        assert interrupted(bpsr.init)
        assert not bpsr.is_initialized()
        assert "init()" in str(failure(bpsr.rank))
    """
    cluster.rank(0, code).finish()


def test_init_works_again_after_shutdown(bpsr_run):
    code = """
        for step in range(3):
            bpsr.init()
            bpsr.init()
            assert bpsr.push_pull(bpsr.rank() + step, average=False) == 1 + 2 * step
            bpsr.shutdown()
            bpsr.shutdown()
            assert not bpsr.is_initialized()
            assert "init()" in str(failure(bpsr.barrier))
    """
    launch(bpsr_run, code)


@pytest.mark.parametrize("ending", ["", "bpsr.barrier()", "bpsr.barrier(); bpsr.shutdown()"])
def test_daemons_exit_well_with_or_without_shutdown(cluster, ending):
    nodes = cluster.daemons() + [cluster.rank(rank, f"bpsr.init()\n{ending}") for rank in (0, 1)]
    for node in nodes:
        node.finish()


def test_exit_is_clean_with_operations_in_flight(cluster):
    code = """
        bpsr.init()
        bpsr.barrier()
        for i in range(20):
            bpsr.push_pull_async(np.ones(200_000))
            bpsr.all_gather_async(np.ones(1000 * i), name="gathered")
        bpsr.receive_async(np.ones(3))
        alone = bpsr.barrier_async(name=f"only {bpsr.rank()}")
        threading.Thread(target=failure, args=(alone.wait,), daemon=True).start()
        bpsr.shutdown()
    """
    daemons = cluster.daemons()
    for rank in [cluster.rank(rank, code) for rank in (0, 1)]:
        assert "Traceback" not in rank.finish().stderr
    # 1 if the first rank to leave failed an operation of the other, which is a race.
    assert all(daemon.finish(None).returncode in (0, 1) for daemon in daemons)


@pytest.mark.parametrize(
    "cause, status", [("raise ValueError('bad batch')", 1), ("bpsr.abort('bad batch')", 0)]
)
def test_a_failure_reaches_the_peers_with_its_text(cluster, cause, status):
    daemons = cluster.daemons()
    culprit = cluster.rank(0, f"bpsr.init()\nbpsr.receive(bytearray(1))\n{cause}")
    code = """
        bpsr.init()
        handle = bpsr.barrier_async()
        bpsr.send_async(b"x", 0)
        print("error:", failure(handle.wait))
    """
    lines = cluster.rank(1, code).finish().stdout.splitlines()
    assert any(line.startswith("error:") and "bad batch" in line for line in lines)
    culprit.finish(status)
    assert all(daemon.finish(None).returncode != 0 for daemon in daemons)


def test_a_late_peer_times_out(cluster):
    cluster.daemons()
    cluster.rank(1, "bpsr.init()\nsys.stdin.read()")
    code = """
        bpsr.init()
        assert failure(bpsr.push_pull, 1.0, timeout=0.05).status == bpsr.Status.TIMEOUT
    """
    cluster.rank(0, code).finish()


def test_forked_children_leave_the_job_alone(bpsr_run):
    code = """
        bpsr.init()
        rank = bpsr.rank()
        for leave in (sys.exit, os._exit, lambda _: 1 / 0):
            handle = bpsr.push_pull_async(np.full(500_000, rank + 1.0))
            if (child := os.fork()) == 0:
                assert bpsr.rank() == rank and not bpsr.is_initialized()
                assert "forked" in str(failure(bpsr.barrier))
                for wait in (handle.wait, handle.result, handle.exception):
                    assert "forked" in str(failure(wait))
                if leave is os._exit:
                    bpsr.shutdown()
                leave(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status == (leave not in (sys.exit, os._exit))
            assert (handle.wait() == 1.5).all()
        bpsr.barrier()
    """
    launch(bpsr_run, code)


def test_a_forked_child_does_not_hide_its_parents_death(cluster):
    cluster.daemons()
    code = """
        bpsr.init()
        bpsr.receive(bytearray(1))
        if os.fork() == 0:
            sys.stdin.read()  # Lives until the test closes the pipe.
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    parent = cluster.rank(0, code)
    code = """
        bpsr.init()
        handle = bpsr.barrier_async()
        bpsr.send_async(b"x", 0)
        assert failure(handle.wait).status == bpsr.Status.PEER
    """
    cluster.rank(1, code).finish()
    parent.finish(-signal.SIGKILL)
