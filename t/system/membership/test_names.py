"""Ranks with different names never meet, and jobs take turns at a scheduler that persists."""

import json
import subprocess

import pytest
from harness import DEADLINE_SECONDS
from operations import Operations, by_rank

TORCHRUN = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": "none"}


@pytest.fixture
def pool(job):
    """A scheduler and a server that persist."""
    job.use_scheduler(machines=None, servers=1)
    job.settings |= {"BPSR_JOB_ID": None, "BPSR_LOG_LEVEL": "info"}
    job.add_scheduler(BPSR_PERSIST=1)
    job.add_server(BPSR_PERSIST=1)
    return job


def arrive(pool, rank, size=2, **variables):
    worker = pool.add_worker(RANK=rank, WORLD_SIZE=size, **variables)
    pool.scheduler.wait_to_say(rf"pid {worker.pid}\) came for job")
    return worker


def run_to_the_end(job, workers):
    for worker in workers:
        worker.joined().check()
    calls = by_rank([Operations([0] * len(workers)).push_pull(1000)])
    for worker, own in zip(workers, calls, strict=True):
        worker.start(own)
    for worker in workers:
        worker.started()
        worker.results()[0].check()
    for reply in job.shut_down(workers):
        reply.check()


def status(job, *flags):
    address = f"127.0.0.1:{job.settings['DMLC_PS_ROOT_PORT']}"
    command = [job.build / "bpsr-status", "-S", address, "-i", "10ms", *flags]
    return subprocess.run(command, env={}, capture_output=True, text=True, timeout=DEADLINE_SECONDS)


def test_interleaved_jobs_take_turns_and_one_that_is_half_there_holds_up_nobody(pool):
    half = arrive(pool, 0, BPSR_JOB_ID="half")
    greedy = [arrive(pool, rank, BPSR_JOB_ID="greedy", DMLC_NUM_SERVER=2) for rank in range(2)]
    a0, b1 = arrive(pool, 0, BPSR_JOB_ID="größe"), arrive(pool, 1, BPSR_JOB_ID="b")
    a1, b0 = arrive(pool, 1, BPSR_JOB_ID="größe"), arrive(pool, 0, BPSR_JOB_ID="b")
    for node in (b0, b1, pool.scheduler):
        node.wait_to_say('job "b" waits its turn, as the scheduler is serving job "größe"')
    seen = json.loads(status(pool, "--json").stdout)
    assert seen["name"] == "größe"
    assert {each["name"]: (each["workers"], each["missing"]) for each in seen["waiting"]} == {
        "half": (1, "rank 1"),
        "greedy": (2, ""),
        "b": (2, ""),
    }
    assert '"b" has 2 workers, and is waiting for its turn' in status(pool, "--job-id=b").stdout
    assert 'no job with the id "c"' in status(pool, "--job-id=c").stderr
    run_to_the_end(pool, [a0, a1])
    run_to_the_end(pool, [b0, b1])
    run_to_the_end(pool, [half, arrive(pool, 1, BPSR_JOB_ID="half")])
    pool.add_server()
    run_to_the_end(pool, greedy)


def test_a_stale_rank_never_meets_the_next_attempt_and_a_master_may_be_spelled_two_ways(pool):
    stale = arrive(pool, 1, **TORCHRUN)
    again = TORCHRUN | {"MASTER_PORT": 29501}
    fresh = [arrive(pool, 0, **again | {"MASTER_ADDR": "localhost"}), arrive(pool, 1, **again)]
    run_to_the_end(pool, fresh)
    stale.kill()
    pool.scheduler.wait_to_say(f"MASTER_PORT=29500. failed before its turn: .*pid {stale.pid}")


def test_a_job_that_fails_while_it_waits_names_its_own_cause_and_harms_no_other(pool):
    running = [arrive(pool, rank, BPSR_JOB_ID="running") for rank in range(2)]
    twins = [arrive(pool, 0, BPSR_JOB_ID="twins") for _ in range(2)]
    for twin in twins:
        twin.joined().check_failed("CONFIG", "both claim rank 0")
    waiting = arrive(pool, 0, BPSR_JOB_ID="resnet")
    typo = pool.add_worker(RANK=1, WORLD_SIZE=2, BPSR_JOB_ID="resent", BPSR_JOIN_TIMEOUT=1)
    typo.joined().check_failed("TIMEOUT", 'rank 0 of job "resent"; job "resnet" is incomplete too')
    arrive(pool, 1, BPSR_JOB_ID="resnet").kill()
    waiting.joined().check_failed("PEER", "was lost")
    run_to_the_end(pool, running)


def test_a_pool_refuses_a_worker_without_a_name_and_a_server_with_one(pool):
    nameless = pool.add_worker(DMLC_WORKER_ID=0, DMLC_NUM_WORKER=2)
    nameless.joined().check_failed("CONFIG", "no name; set BPSR_JOB_ID")
    pool.add_server(BPSR_PERSIST=1, BPSR_JOB_ID="mine").check_failed('"" and this node.s is "mine"')


@pytest.mark.parametrize("embedded", [False, True], ids=["bpsr-sched", "embedded"])
def test_a_scheduler_for_one_job_shows_another_both_names_and_goes_on(job, embedded):
    job.settings |= TORCHRUN | {"BPSR_JOB_ID": None, "BPSR_LOG_LEVEL": "info", "WORLD_SIZE": 2}
    if embedded:
        job.settings["BPSR_PORT"] = job.reserve_port()
    else:
        job.use_scheduler(machines=None, servers=0)
        job.add_scheduler()
    first = job.add_worker(RANK=0, TORCHELASTIC_RUN_ID="ours")
    (job.scheduler or first).wait_to_say(rf"pid {first.pid}\) joined")
    job.add_worker(RANK=1, TORCHELASTIC_RUN_ID="theirs")
    job.workers.pop().joined().check_failed("CONFIG", "RUN_ID=ours.*RUN_ID=theirs")
    job.add_worker(RANK=1, TORCHELASTIC_RUN_ID="ours", MASTER_ADDR="localhost")
    job.assemble([0, 0])
    first.wait_to_say("RUN_ID=ours.*, with rank and size from RANK and WORLD_SIZE")
    job.check_it_works()
