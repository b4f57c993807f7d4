"""Every node's standard error is a full pipe that nobody reads."""

import contextlib
import os
import signal

import pytest


@pytest.fixture
def stuck(tmp_path):
    """A prefix for a command, which gives it such a pipe."""
    path = tmp_path / "stuck"
    os.mkfifo(path)
    pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(pipe, bytes(4096))
    yield ["sh", "-c", f'exec "$@" 2> "{path}"', "sh"]
    os.close(pipe)


def test_a_job_runs_and_a_loss_reaches_its_callers(job, stuck):
    job.start(2, servers=1, prefix=stuck, BPSR_LOG_LEVEL="trace")
    job.check(job.make.push_pull(50_001), job.make.barrier())
    job.submit([[job.make.push_pull(100, name=f"only.{rank}")[rank]] for rank in range(2)])
    job.workers.pop().kill()
    for worker in job.workers:
        worker.results()[0].check_failed("PEER")
    assert {reply.status for reply in job.shut_down()} == {"PEER"}
    assert job.scheduler.exit_status() == 1


def test_a_signal_still_ends_a_daemon(job, stuck):
    job.start(1, prefix=stuck, BPSR_LOG_LEVEL="error")
    job.scheduler.killed = True
    job.scheduler.process.terminate()
    assert job.scheduler.exit_status() == -signal.SIGTERM
