"""A rank that dies, stops, leaves or never calls gives every survivor an error that names it."""

import re
import socket
import time

import pytest
from facts import about
from operations import MIB, by_rank

HOST = re.escape(socket.gethostname()[:63])

# The arguments of Job.start, the victim, and what the survivors call it.
VICTIMS = {
    "worker": ({"servers": 1}, lambda job: job.workers[1], r"rank 1 \({host}, .*pid {pid}\)"),
    "embedding-rank-0": ({"embedded": True}, lambda job: job.workers[0], r"rank 0"),
}


def get_busy(job):
    """Leaves every rank with tensors in flight, and last with a call that can never finish."""
    operations = [job.make.push_pull(MIB, name=f"layer.{n}", priority=-n) for n in range(6)]
    calls = by_rank(operations)
    for rank, own in enumerate(calls):
        own.append(job.make.push_pull(MIB, name=f"only.{rank}", priority=-9)[rank])
    job.submit(calls)


def check_survivors(job, victim, *patterns):
    survivors = [worker for worker in job.workers if worker is not victim]
    for worker in survivors:
        *in_flight, unmatched = worker.results()
        unmatched.check_failed("PEER", *patterns)
        for reply in in_flight:
            if reply.status == "OK":
                reply.check()
            else:
                reply.check_failed("PEER", *patterns)
        worker.start([job.make.barrier()[0]])
        worker.started()
        worker.results()[0].check_failed("PEER", *patterns)
    verdicts = job.shut_down(survivors)
    for reply in verdicts:
        reply.check_failed("PEER", *patterns)
    assert len({reply.error.rpartition("(BPSR_PEER_TIMEOUT): ")[2] for reply in verdicts}) == 1
    for daemon in job.daemons:
        if daemon is not victim:
            daemon.check_failed(*patterns)


@pytest.mark.parametrize("who", VICTIMS)
def test_a_rank_killed_mid_operation_is_named_by_every_survivor(job, engine, who):
    shape, choose, name = VICTIMS[who]
    job.start(3, **shape, **engine)
    victim = choose(job)
    get_busy(job)
    victim.kill()
    check_survivors(job, victim, name.format(host=HOST, pid=victim.pid))


@pytest.mark.slow
@pytest.mark.parametrize("who", VICTIMS)
def test_a_rank_stopped_mid_operation_is_named_after_the_peer_timeout(job, io, sanitized, who):
    shape, choose, name = VICTIMS[who]
    job.start(3, **shape, BPSR_IO=io, BPSR_PEER_TIMEOUT=3 if sanitized else 1.5)
    victim = choose(job)
    get_busy(job)
    victim.stop()
    check_survivors(job, victim, name.format(host=HOST, pid=victim.pid), "BPSR_PEER_TIMEOUT")
    # On waking it finds the job gone, and neither hangs nor crashes.
    victim.resume()
    victim.results()[-1].check_failed("PEER")
    job.shut_down([victim])[0].check_failed("PEER")


@pytest.mark.slow
def test_an_idle_job_outlives_its_peer_timeout(job):
    job.start(2, servers=1, BPSR_PEER_TIMEOUT=1.5)
    time.sleep(2.5)
    job.check_it_works()


def test_a_death_on_one_machine_is_named_too(job, io):
    for rank in range(3):
        job.add_worker(BYTEPS_LOCAL_RANK=rank, BYTEPS_LOCAL_SIZE=3, BPSR_IO=io)
    job.assemble([0, 0, 0])
    get_busy(job)
    job.workers[2].kill()
    check_survivors(job, job.workers[2], rf"rank 2 \(.*pid {job.workers[2].pid}\)")


def test_an_abort_gives_its_reason_to_every_node(job, engine):
    job.start(3, servers=1, **engine)
    get_busy(job)
    quitter = job.workers[1]
    quitter.send("abort", reason="the loss is NaN")
    quitter.reply("abort").check()
    check_survivors(job, quitter, "rank 1", "the loss is NaN")
    quitter.results()[-1].check_failed("CANCELLED", "the loss is NaN")
    job.shut_down([quitter])[0].check_failed("CANCELLED")


@pytest.mark.parametrize("leaver", [0, 2])
@pytest.mark.parametrize("shape", [{"servers": 3}, {"embedded": True}], ids=["daemons", "embedded"])
def test_a_rank_with_fewer_batches_is_named_with_the_call_it_never_joined(job, io, shape, leaver):
    job.start(3, **shape, BPSR_IO=io)
    job.check(job.make.push_pull(MIB, name="gradient"))
    others = [worker for worker in job.workers if worker is not job.workers[leaver]]
    for call in (2, 3):
        for worker in others:
            worker.start([job.make.push_pull(MIB, name="gradient")[0]])
            worker.started()
        if call == 2:
            job.workers[leaver].shutdown()
        for worker in others:
            (reply,) = worker.results()
            reply.check_failed(
                "LEFT", about(f"rank {leaver}", "left"), rf'"gradient" \(call {call}\)'
            )
    job.shut_down(others)
    job.workers[leaver].reply("shutdown").check()
    assert job.workers[leaver].exit_status() == 0
    for daemon in job.daemons:
        daemon.check_failed("left early", rf"rank {leaver} \(")


def test_shutting_down_cancels_the_ranks_unfinished_calls(job, engine):
    job.start(2, servers=2, **engine)
    get_busy(job)
    leaver, other = job.workers
    leaver.shutdown()
    leaver.reply("shutdown").check()
    for worker, status in ((leaver, "CANCELLED"), (other, "LEFT")):
        replies = worker.results()
        replies[-1].check_failed(status)
        for reply in replies:
            if reply.status == "OK":
                reply.check()
            else:
                reply.check_failed(status)
    job.shut_down([other])
    assert leaver.exit_status() == 0
    for daemon in job.daemons:
        daemon.check_failed("left early", r"rank 0 \(")


@pytest.mark.parametrize("given_by", ["variable", "option"])
def test_a_call_that_a_rank_never_makes_times_out_on_every_rank_and_fails_the_jobs_end(
    job, io, given_by
):
    job.start(3, servers=1, BPSR_IO=io, BPSR_OP_TIMEOUT=0.3 if given_by == "variable" else None)
    calls = job.make.push_pull(MIB, name="gradient", timeout_ms=300 * (given_by == "option"))
    causes = ['"gradient"', r"no matching\D*ranks 1, 2\b", "BPSR_OP_TIMEOUT"]
    causes.append(about("rank 1", HOST))
    punctual, *late = job.workers
    punctual.start([calls[0]])
    punctual.started()
    punctual.results()[0].check_failed("TIMEOUT", *causes)
    # Their calls must not wait for, or meet, rank 0's next step.
    punctual.start([calls[0].but(timeout_ms=150_000)])
    punctual.started()
    for worker in late:
        worker.start([calls[1].but(timeout_ms=150_000)])
        worker.started()
    for worker in job.workers:
        worker.results()[0].check_failed("TIMEOUT", *causes)
    for reply in job.shut_down():
        reply.check_failed("TIMEOUT", *causes)
    for daemon in job.daemons:
        daemon.check_failed(*causes)
