"""Jobs that share a pool: their tokens, their memory, their stragglers and their remains.

TEST_JOBS=1000 makes the last a soak.
"""

import os
import pathlib
import time

import pytest
from harness import wait_until
from metrics import scrape
from operations import MIB, Operations
from processes import run
from states import Weights

JOBS = int(os.environ.get("TEST_JOBS", "32"))


def start_pool(job, **settings):
    job.use_scheduler(machines=None, servers=1)
    job.settings |= {"BPSR_JOB_ID": None, "BYTEPS_FORCE_DISTRIBUTED": 1, "BPSR_CORES": 1}
    job.settings |= {"BPSR_EMBED_SERVER": 0, "BPSR_LOG_LEVEL": "info"}
    job.add_scheduler(BPSR_PERSIST=1, **settings)
    job.add_server(BPSR_PERSIST=1, **settings)


def add_rank(job, name, rank, **variables):
    place = {"RANK": rank, "WORLD_SIZE": 2, "DMLC_WORKER_ID": rank}
    return job.add_worker(BPSR_JOB_ID=name, **place, **variables)


def joined(workers):
    for worker in workers:
        worker.joined().check()
    return workers


def start_job(job, name, **variables):
    return joined([add_rank(job, name, rank, **variables) for rank in range(2)])


def call(workers, operation):
    for worker, own in zip(workers, operation, strict=True):
        worker.start([own])
    for worker in workers:
        worker.started()
    return [worker.results()[0] for worker in workers]


def check_sum(workers):
    for reply in call(workers, Operations([0, 1]).push_pull(MIB // 4)):
        reply.check()


def team_token(job, team, secret):
    command = [job.build / "bpsr-sched", "--team-token", team]
    return run(*command, bare=True, env={"BPSR_TOKEN": secret}).stdout.strip()


def test_teams_with_one_job_name_neither_meet_nor_see_one_another(job):
    start_pool(job, BPSR_TOKEN="the pool's")
    tokens = {team: team_token(job, team, "the pool's") for team in ("red", "blue")}
    halves = {team: [add_rank(job, "run", 0, BPSR_TOKEN=tokens[team])] for team in tokens}
    for team, workers in halves.items():
        workers.append(add_rank(job, "run", 1, BPSR_TOKEN=tokens[team]))
        check_sum(joined(workers))

    def seen_with(token, *flags):
        address = f"127.0.0.1:{job.settings['DMLC_PS_ROOT_PORT']}"
        command = [job.build / "bpsr-status", "-i", "10ms", "-S", address, *flags]
        result = run(*command, status=None, bare=True, env={"BPSR_TOKEN": token})
        return result.stdout + result.stderr

    assert "red/run" in seen_with("the pool's") and "blue/run" in seen_with("the pool's")
    assert str(halves["red"][0].pid) in seen_with(tokens["red"])
    assert str(halves["red"][0].pid) in seen_with("the pool's", "--job-id", "red/run")
    ambiguous = seen_with("the pool's", "--job-id", "run")
    assert not any(f"{workers[0].pid} " in ambiguous for workers in halves.values())
    assert "blue" not in seen_with(tokens["red"])
    halves["red"][0].kill()
    job.scheduler.wait_to_say('job "red/run" failed')
    check_sum(halves["blue"])


def test_a_teams_token_is_good_for_no_other_team_no_other_pool_and_no_server(job):
    start_pool(job, BPSR_TOKEN="the pool's")
    token = team_token(job, "red", "the pool's")
    for wrong in (token.replace("red", "blue"), team_token(job, "red", "another pool's")):
        add_rank(job, "run", 0, BPSR_TOKEN=wrong).joined().check_failed("CONFIG", "token")
    job.add_server(BPSR_TOKEN=token).check_failed("token")


def test_a_job_that_passes_its_quota_fails_alone(job):
    start_pool(job, BPSR_JOB_MEMORY="8M")
    modest, greedy = start_job(job, "modest"), start_job(job, "greedy")
    for reply in call(modest, Weights(Operations([0, 1]), "w", MIB).share()):
        reply.check()
    for reply in call(greedy, Weights(Operations([0, 1]), "w", 3 * MIB).share()):
        reply.check_failed("RESOURCE", "BPSR_JOB_MEMORY")
    check_sum(modest)


def test_a_job_that_floods_the_server_harms_no_other(job):
    start_pool(job, BPSR_SERVER_MEMORY="16M")
    modest = start_job(job, "modest")
    flooder, _ = start_job(job, "flood", BYTEPS_SCHEDULING_CREDIT=1000)
    make = Operations([0, 1])
    flooder.start([make.push_pull(MIB // 16, name=f"alone.{n}")[0] for n in range(200)])
    flooder.started()
    for _ in range(10):
        check_sum(modest)


def test_one_scrape_names_a_steady_straggler(job):
    port = job.reserve_port()
    start_pool(job, BPSR_METRICS_PORT=port)
    punctual, late = start_job(job, "slow")
    for _ in range(5):
        first, second = Operations([0, 1]).push_pull(1000)
        punctual.start([first])
        punctual.started()
        time.sleep(0.1)
        call([late], [second])[0].check()
        punctual.results()[0].check()
    metrics = scrape(port, job="slow")
    waited = [metrics["bpsr_waited_for_seconds_total", "rank", rank] for rank in "01"]
    assert waited[1] > waited[0]


def test_plain_and_elastic_jobs_outlive_the_pools_scheduler_and_then_its_server(job):
    start_pool(job)
    jobs = [start_job(job, "plain"), start_job(job, "elastic", BPSR_MIN_SIZE=1)]
    job.scheduler.kill()
    for workers in jobs:
        check_sum(workers)
    job.add_scheduler(BPSR_PERSIST=1)
    for name in ("plain", "elastic"):
        job.scheduler.wait_to_say(f'job "{name}" goes on')
    jobs.append(start_job(job, "new"))
    job.servers[0].kill()
    job.add_server(BPSR_PERSIST=1)
    for workers in jobs:
        check_sum(workers)
        assert [reply.status for reply in job.shut_down(workers)] == ["OK"] * 2


def test_an_elastic_job_regroups_in_a_pool_of_plain_ones(job):
    start_pool(job)
    survivor, victim = start_job(job, "elastic", BPSR_MIN_SIZE=1)
    victim.kill()
    call([survivor], Operations([0, 1]).barrier()[:1])[0].check_failed("REGROUP")
    survivor.send("regroup", step=1)
    survivor.joined().check()
    call([survivor], Operations([0]).push_pull(1000))[0].check()
    job.scheduler.wait_to_say('job "elastic": generation 2')


@pytest.mark.slow
def test_a_plain_job_outlives_a_scheduler_that_was_stopped_for_too_long(job):
    job.settings["BPSR_PEER_TIMEOUT"] = 2
    start_pool(job)
    workers = start_job(job, "plain")
    job.scheduler.stop()
    for node in (*workers, *job.servers):
        node.wait_to_say("lost the scheduler")
    check_sum(workers)
    job.scheduler.resume()
    for worker in workers:
        worker.wait_to_say("has a scheduler again")
    check_sum(workers)
    assert [reply.status for reply in job.shut_down(workers)] == ["OK"] * 2


@pytest.mark.timeout(180 + JOBS)
def test_jobs_that_end_or_are_killed_leave_nothing_in_the_daemons(job, sanitized):
    start_pool(job)
    job.settings["BPSR_COUNTERS_DIR"] = None
    daemons = [job.scheduler, *job.servers]

    def holdings():
        maps = [pathlib.Path(f"/proc/{daemon.pid}/maps").read_text() for daemon in daemons]
        descriptors = [len(daemon.descriptors()) for daemon in daemons]
        return [text.count("/memfd:") for text in maps], descriptors

    def run_jobs(numbers):
        for number in numbers:
            workers = start_job(job, f"job-{number}")
            check_sum(workers)
            if number % 4 == 0:
                workers[0].start(Operations([0, 1]).push_pull(MIB // 4)[:1])
                workers[0].started()
                workers[1].kill()
                workers[0].results()[0].check_failed("PEER")
            job.shut_down(workers[: 1 if number % 4 == 0 else 2])
            for worker in workers:
                worker.close()
        job.scheduler.wait_to_say(f'job "job-{numbers[-1]}" has ended')
        wait_until(lambda: len(job.servers[0].tcp_sockets()) <= 2, "the server's links to close")
        return [daemon.memory("VmRSS") for daemon in daemons]

    before, held = run_jobs(range(JOBS // 16 * 4)), holdings()
    after = run_jobs(range(JOBS // 16 * 4, JOBS))
    wait_until(lambda: holdings() <= held, f"descriptors and shared memory to return to {held}")
    print(f"resident bytes: {before} and then {after}; {held} and then {holdings()}")
    assert sanitized or all(new - old < 8 * MIB for old, new in zip(before, after, strict=True))
