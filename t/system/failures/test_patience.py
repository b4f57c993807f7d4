"""Long waits say what they are for, again and again, and they end."""

import re
import time

import pytest
from facts import about
from harness import wait_until

MINUTE = 60


def wait_for_warnings(node, pattern, count):
    wait_until(
        lambda: len([line for line in node.warnings() if re.search(pattern, line)]) >= count,
        f"{node.name} to warn of {pattern!r}",
        seconds=2 * MINUTE,
    )


def lacking(job, role):
    """Starts all of a job but one role. Returns the checks of its warnings and of its end."""
    job.use_scheduler(machines=2, servers=1)
    job.settings["BPSR_JOIN_TIMEOUT"] = 30
    if role != "scheduler":
        job.add_scheduler()
    if role != "server":
        job.add_server()
    for machine in range(1 if role == "worker" else 2):
        job.add_worker(DMLC_WORKER_ID=machine)
    missing = {
        "scheduler": r"reach\D*scheduler\D*127\.0\.0\.1:\d+",
        "server": r"waiting\D*1 of 1 server\D*bpsr-server",
        "worker": r"waiting\D*worker 1\D*DMLC_WORKER_ID",
    }[role]

    def check():
        for node in job.nodes:
            wait_for_warnings(node, missing, 2)
        for worker in job.workers:
            worker.joined().check_failed("TIMEOUT", "BPSR_JOIN_TIMEOUT", missing)
        for daemon in job.daemons:
            daemon.check_failed("BPSR_JOIN_TIMEOUT", missing)

    return check


def with_a_late_rank(job):
    job.start(3, servers=1)
    calls = job.make.push_pull(100_000, name="gradient")
    for rank in (0, 2):
        job.workers[rank].start([calls[rank]])
        job.workers[rank].started()

    def check():
        for rank in (0, 2):
            late = r'"gradient" \(call 1\)\D*waiting\D*rank 1\D+6\d'
            wait_for_warnings(job.workers[rank], late, 1)
        job.workers[1].start([calls[1]])
        job.workers[1].started()
        job.check_results()
        job.finish()

    return check


def with_a_rank_that_stays(job):
    job.start(3, embedded=True)
    job.workers[0].shutdown()
    job.workers[1].send("receive")

    def check():
        wait_for_warnings(job.workers[0], r"ranks 1, 2\D*shut down", 1)
        wait_for_warnings(job.workers[1], r"receive\D*any rank\D*tag 0\D*waiting", 1)
        job.workers[2].shutdown()
        job.workers[1].reply("receive").check_failed("LEFT")
        job.workers[1].shutdown()
        for worker in job.workers:
            worker.reply("shutdown").check()

    return check


@pytest.mark.slow
def test_those_who_wait_say_for_whom_every_10_s_at_the_start_and_every_minute_after(
    new_job, sanitized
):
    """One test, so that the jobs wait side by side."""
    if sanitized:
        pytest.skip("it waits for a minute, which the build without sanitizers does")
    began = time.monotonic()
    checks = [with_a_late_rank(new_job()), with_a_rank_that_stays(new_job())]
    for check in [lacking(new_job(), role) for role in ("scheduler", "server", "worker")] + checks:
        check()
    assert time.monotonic() - began >= MINUTE


@pytest.mark.parametrize("how", ["shutdown", "return"])
def test_a_hosting_rank_waits_for_the_others_to_shut_down_only_so_long(job, how):
    job.start(3, embedded=True, BPSR_OP_TIMEOUT=0.5)
    host, *others = job.workers
    causes = [about("rank 0", r"shut down\D*0.5 s"), "BPSR_OP_TIMEOUT", r"waiting\D*ranks 1, 2"]
    if how == "shutdown":
        job.shut_down([host])[0].check_failed("TIMEOUT", *causes)
    else:
        assert host.exit_status() == 0
    for reply in job.shut_down(others):
        reply.check_failed("TIMEOUT", *causes)
