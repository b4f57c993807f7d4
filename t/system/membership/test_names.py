"""Ranks with different names never meet, and jobs share daemons that persist."""

import json

import pytest
from harness import wait_until
from operations import MIB, Operations, by_rank
from processes import run
from states import Weights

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
    pool.scheduler.wait_to_say(rf"pid {worker.pid}\) joined job")
    return worker


def arrive_all(pool, name, **variables):
    workers = [arrive(pool, rank, BPSR_JOB_ID=name, **variables) for rank in range(2)]
    for worker in workers:
        worker.joined().check()
    return workers


def start_summing(workers, count=1000):
    calls = by_rank([Operations([0] * len(workers)).push_pull(count)])
    for worker, own in zip(workers, calls, strict=True):
        worker.start(own)


def check_sums(workers):
    for worker in workers:
        worker.started()
        worker.results()[0].check()


def finish(job, workers):
    start_summing(workers)
    check_sums(workers)
    for reply in job.shut_down(workers):
        reply.check()


def run_to_the_end(job, workers):
    for worker in workers:
        worker.joined().check()
    finish(job, workers)


def status(job, *flags):
    return run(job.build / "bpsr-status", "-i", "10ms", *flags, status=None, bare=True)


def ask(job, *flags):
    return status(job, "-S", f"127.0.0.1:{job.settings['DMLC_PS_ROOT_PORT']}", *flags)


def test_interleaved_jobs_run_at_once_and_one_that_is_half_there_holds_up_nobody(pool):
    half = arrive(pool, 0, BPSR_JOB_ID="half")
    greedy = [arrive(pool, rank, BPSR_JOB_ID="greedy", DMLC_NUM_SERVER=2) for rank in range(2)]
    a0, b1 = arrive(pool, 0, BPSR_JOB_ID="größe"), arrive(pool, 1, BPSR_JOB_ID="b")
    a1, b0 = arrive(pool, 1, BPSR_JOB_ID="größe"), arrive(pool, 0, BPSR_JOB_ID="b")
    for worker in (a0, a1, b0, b1):
        worker.joined().check()
        assert worker.facts["servers"] == 1
    seen = json.loads(ask(pool, "--json").stdout)
    assert {each["name"]: (each["workers"], each["running"]) for each in seen["others"]} == {
        "half": (1, False),
        "greedy": (2, False),
        "größe": (2, True),
        "b": (2, True),
    }
    missing = {each["name"]: each["missing"] for each in seen["waiting"]}
    assert missing["half"] == "rank 1" and "1 of 2 servers" in missing["greedy"]
    assert '"b" has 2 workers, and is running' in ask(pool).stdout
    assert 'no job with the id "c"' in ask(pool, "--job-id=c").stderr
    start_summing([a0, a1], MIB)
    finish(pool, [b0, b1])
    check_sums([a0, a1])
    finish(pool, [a0, a1])
    run_to_the_end(pool, [half, arrive(pool, 1, BPSR_JOB_ID="half")])
    once = pool.add_server()
    run_to_the_end(pool, greedy)
    assert once.exit_status() == 0


def test_the_status_of_a_job_counts_only_its_own_sums(pool):
    pool.settings |= {"BPSR_EMBED_SERVER": 0, "BYTEPS_FORCE_DISTRIBUTED": 1}
    busy, idle = arrive_all(pool, "busy"), arrive_all(pool, "idle")
    start_summing(busy, MIB)
    check_sums(busy)
    for result, workers, summed in [
        (ask(pool, "--json", "--job-id=busy"), busy, 4 * MIB),
        (status(pool, "--json", "--pid", idle[1].pid), idle, 0),
    ]:
        nodes = json.loads(result.stdout)["nodes"]
        assert [node["pid"] for node in nodes] == [node.pid for node in workers + pool.servers]
        assert nodes[-1]["totals"]["summed_bytes"] == summed


def test_jobs_that_end_or_fail_harm_no_other_and_leave_nothing_behind(pool):
    steady = arrive_all(pool, "steady")
    before = [len(daemon.descriptors()) for daemon in pool.daemons]
    finish(pool, arrive_all(pool, "brief"))
    victim, survivor = arrive_all(pool, "doomed")
    start_summing(steady, MIB)
    victim.kill()
    pool.scheduler.wait_to_say(f'job "doomed" failed: .*pid {victim.pid}')
    pool.shut_down([survivor])[0].check_failed("PEER", f"pid {victim.pid}")
    check_sums(steady)
    wait_until(
        lambda: [len(daemon.descriptors()) for daemon in pool.daemons] == before,
        "the daemons to close the other jobs' descriptors",
    )
    finish(pool, steady)


def test_a_servers_memory_bounds_its_jobs_together_and_fails_the_one_that_passes_it(job):
    job.use_scheduler(machines=None, servers=1)
    job.settings |= {"BPSR_JOB_ID": None, "BPSR_LOG_LEVEL": "info", "BPSR_EMBED_SERVER": 0}
    job.settings |= {"BYTEPS_FORCE_DISTRIBUTED": 1, "BPSR_CORES": 1}
    job.add_scheduler(BPSR_PERSIST=1)
    job.add_server(BPSR_PERSIST=1, BPSR_SERVER_MEMORY="16M")

    def share_10_mib(name):
        worker = arrive(job, 0, size=1, BPSR_JOB_ID=name)
        worker.joined().check()
        worker.start(by_rank([Weights(Operations([0]), "w", 10 * MIB // 4).share()])[0])
        worker.started()
        return worker, worker.results()[0]

    first, reply = share_10_mib("first")
    reply.check()
    share_10_mib("second")[1].check_failed("RESOURCE", "BPSR_SERVER_MEMORY", "other jobs")
    finish(job, [first])
    job.scheduler.wait_to_say('job "first" has ended')
    share_10_mib("third")[1].check()


def test_a_server_that_disagrees_binds_no_job_whether_it_stays_or_has_gone(pool):
    odd = {"BPSR_PERSIST": 1, "BYTEPS_PARTITION_BYTES": 8192}
    gone, stays = pool.add_server(**odd), pool.add_server(**odd)
    for server in (gone, stays):
        pool.scheduler.wait_to_say(rf"pid {server.pid}\) joined")
    gone.process.terminate()
    assert gone.exit_status() == 0
    other = arrive_all(pool, "other", BYTEPS_PARTITION_BYTES=4096)
    alike = arrive_all(pool, "alike", BYTEPS_PARTITION_BYTES=8192, DMLC_NUM_SERVER=2)
    assert [workers[0].facts["servers"] for workers in (other, alike)] == [1, 2]
    stays.wait_to_say("BYTEPS_PARTITION_BYTES is 4096")
    finish(pool, other)
    finish(pool, alike)


def test_a_stale_rank_never_meets_the_next_attempt_and_a_master_may_be_spelled_two_ways(pool):
    stale = arrive(pool, 1, **TORCHRUN)
    again = TORCHRUN | {"MASTER_PORT": 29501}
    fresh = [arrive(pool, 0, **again | {"MASTER_ADDR": "localhost"}), arrive(pool, 1, **again)]
    run_to_the_end(pool, fresh)
    stale.kill()
    pool.scheduler.wait_to_say(f"MASTER_PORT=29500. failed: .*pid {stale.pid}")


def test_a_job_that_fails_while_it_waits_names_its_own_cause_and_harms_no_other(pool):
    running = [arrive(pool, rank, BPSR_JOB_ID="running") for rank in range(2)]
    twins = [arrive(pool, 0, BPSR_JOB_ID="twins") for _ in range(2)]
    for twin in twins:
        twin.joined().check_failed("CONFIG", "both claim rank 0")
    waiting = arrive(pool, 0, size=3, BPSR_JOB_ID="resnet")
    typo = pool.add_worker(RANK=1, WORLD_SIZE=2, BPSR_JOB_ID="resent", BPSR_JOIN_TIMEOUT=1)
    typo.joined().check_failed(
        "TIMEOUT", 'rank 0; this is job "resent", and job "resnet" is incomplete'
    )
    arrive(pool, 1, size=3, BPSR_JOB_ID="resnet").kill()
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
