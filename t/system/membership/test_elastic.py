"""Jobs that outlive their nodes, and daemons that outlive their jobs."""

import re
import resource

import pytest
from gradients import THRESHOLD, Gradient
from harness import wait_until
from hosts import block, on
from operations import MIB, Operations, by_rank
from states import Weights

NO_STEP = -1
ENDED = '" has ended|" failed: '


class Elastic:
    """A job at a scheduler with a minimum size. job.workers are its ranks, in order."""

    def __init__(self, job, machines, servers=0, least=1, **scheduler):
        self.job = job
        self.machine_of = {}
        job.use_scheduler(len(set(machines)), servers)
        job.settings["BYTEPS_FORCE_DISTRIBUTED"] = 1
        self.least = least
        for _ in range(servers):
            job.add_server()
        workers = [
            self.add_worker(machine, machines[:rank].count(machine), machines.count(machine))
            for rank, machine in enumerate(machines)
        ]
        # Last, so that the others' starting doesn't count against its timeouts.
        job.add_scheduler(BPSR_MIN_SIZE=least, BPSR_LOG_LEVEL="info", **scheduler)
        self.seat(workers, generation=1, step=NO_STEP, servers=servers)

    def add_worker(self, machine, local_rank=0, local_size=1, **variables):
        """It isn't one of job.workers until it has been seated."""
        worker = self.job.add_worker(
            DMLC_WORKER_ID=machine,
            BYTEPS_LOCAL_RANK=local_rank,
            BYTEPS_LOCAL_SIZE=local_size,
            **{"BPSR_MIN_SIZE": self.least} | variables,
        )
        self.machine_of[worker] = machine
        return self.job.workers.pop()

    def seat(self, workers, **facts):
        """Asserts that they become the ranks, in this order, are told facts, and sum rightly."""
        job = self.job
        for worker in workers:
            worker.joined().check()
        job.workers[:] = workers
        machines = [self.machine_of[worker] for worker in workers]
        assert job.facts("rank") == list(range(len(workers)))
        assert job.facts("local_size") == [machines.count(own) for own in machines]
        for name, value in (facts | {"size": len(workers)}).items():
            assert job.facts(name) == [value] * len(workers), name
        first_seen = list(dict.fromkeys(machines))
        job.make = Operations(map(first_seen.index, machines), seed=job.facts("generation")[0])
        job.check(job.make.push_pull(70_001, name="same"), job.make.broadcast(9, len(workers) - 1))

    def interrupt(self, victim, harm=None):
        """Harms victim while the other ranks wait for one that is late. Gives their errors."""
        job = self.job
        late = victim if victim in job.workers else job.workers[-1]
        calls = dict(zip(job.workers, job.make.push_pull(70_001, name="same"), strict=True))
        waiting = [worker for worker in job.workers if worker is not late]
        for worker in waiting:
            worker.start([calls[worker]])
            worker.started()
        (harm or victim.kill)()
        return [worker.results()[0] for worker in waiting]

    def await_newcomers(self, count):
        def have_heard(worker):
            worker.send("describe")
            return worker.joined().facts["newcomers"] == count

        wait_until(lambda: have_heard(self.job.workers[-1]), f"word of {count} newcomers")

    def admit(self):
        return [reply.status for reply in everywhere(self.job.workers, "admit")]

    def finish(self, daemons):
        for reply in self.job.shut_down():
            reply.check()
        assert [node.exit_status() for node in daemons] == [0] * len(daemons)


def everywhere(workers, verb):
    for worker in workers:
        worker.send(verb)
    return [worker.reply(verb) for worker in workers]


def regroup(workers, *steps):
    for worker, step in zip(workers, steps, strict=True):
        worker.send("regroup", step=step)


def check_regrouping(replies, *patterns):
    assert replies
    for reply in replies:
        reply.check_failed("REGROUP", *patterns)
        assert "restart the job" not in reply.error


def test_survivors_keep_the_default_token_when_its_file_has_gone(job):
    file = job.folder / "config/bpsr/token"
    file.parent.mkdir(parents=True)
    file.write_text("the default")
    elastic = Elastic(job, [0, 1, 2], servers=1, BPSR_TOKEN="the default")
    file.unlink()
    a, b, c = job.workers
    check_regrouping(elastic.interrupt(a), "was lost")
    regroup([b, c], 1, 1)
    elastic.seat([b, c], generation=2)
    elastic.finish(job.daemons)
    assert not file.exists()


def test_survivors_go_on_through_losses_and_arrivals(job, engine):
    job.settings |= engine
    elastic = Elastic(job, [0, 0, 1, 2], servers=2, least=2)
    a, b, c, d = job.workers
    check_regrouping(elastic.interrupt(a), rf"rank 0 \(.*pid {a.pid}\) was lost")
    regroup([b, c, d], 6, 7, 7)
    elastic.seat([b, c, d], generation=2, step=7, holder=1, behind=1)

    lost, kept = job.servers
    lost.kill()
    job.check(job.make.push_pull(70_001, name="same"))

    # d is still computing when the others regroup, and must be waited for.
    extra = elastic.add_worker(5)
    elastic.await_newcomers(1)
    assert elastic.admit() == ["REGROUP"] * 3
    regroup(job.workers, 7, 7, 7)
    elastic.seat([b, c, d, extra], generation=3, step=7)
    extra.kill()
    job.scheduler.wait_to_say(rf"pid {extra.pid}\) was lost")
    regroup([b, c], 8, 8)
    replacement = elastic.add_worker(0, 0, 2)
    job.scheduler.wait_to_say(f"{replacement.pid}. joined")
    regroup([d], 9)
    replacement_facts = {"generation": 4, "step": 9, "holder": 2, "behind": 3}
    elastic.seat([b, c, d, replacement], **replacement_facts)
    assert job.facts("local_rank") == [1, 0, 0, 0]

    # A machine's ranks are admitted together, and only between steps.
    assert elastic.admit() == ["OK"] * 4
    first = elastic.add_worker(7, 1, 2)
    single = elastic.add_worker(8)
    elastic.await_newcomers(1)
    second = elastic.add_worker(7, 0, 2)
    elastic.await_newcomers(3)
    job.check(job.make.push_pull(1000))
    assert elastic.admit() == ["REGROUP"] * 4
    regroup(job.workers, 10, 10, 10, 10)
    elastic.seat([*job.workers, second, first, single], generation=5, step=10, holder=0, behind=3)
    assert elastic.admit() == ["OK"] * 7
    assert "last operations" not in b.said()
    elastic.finish([job.scheduler, kept])


def test_compression_starts_afresh_in_each_generation(job):
    def train():
        options = {"gradient": 1, "compression": None, "momentum": 0.5}
        gradient = Gradient(job, "fc", "onebit", THRESHOLD, **options)
        job.check(gradient.step(), gradient.step())

    job.settings["BPSR_COMPRESSION"] = "onebit"
    elastic = Elastic(job, [0, 1], servers=1)
    train()
    newcomer = elastic.add_worker(2)
    elastic.await_newcomers(1)
    regroup(job.workers, 2, 2)
    elastic.seat([*job.workers, newcomer], generation=2)
    train()
    assert "bpsr-sched: the job is regrouping, because workers want" in job.scheduler.said()
    elastic.finish(job.daemons)


def test_the_dead_are_not_waited_for_and_the_minimum_is(job):
    elastic = Elastic(job, [0, 1, 2, 3], least=2)
    a, b, c, d = job.workers
    check_regrouping(elastic.interrupt(d))
    regroup([a, b], 3, 4)
    wait_until(lambda: len(b.tcp_sockets()) <= 1, "b to have left its generation")
    b.kill()
    c.kill()
    newcomer = elastic.add_worker(1)
    elastic.seat([a, newcomer], step=3, holder=0, behind=1)
    elastic.finish([job.scheduler])


def test_a_stopped_rank_is_left_out_and_learns_that(job, sanitized):
    job.settings["BPSR_PEER_TIMEOUT"] = 4 if sanitized else 2
    elastic = Elastic(job, [0, 1, 2])
    a, b, c = job.workers
    check_regrouping(elastic.interrupt(b, b.stop), rf"pid {b.pid}\)", "silent")
    regroup([a, c], 1, 1)
    elastic.seat([a, c], generation=2, step=1, behind=0)
    b.resume()
    regroup([b], 99)
    b.joined().check_failed("PEER")
    job.check(job.make.push_pull(1000))
    elastic.finish([job.scheduler])


@pytest.mark.parametrize(
    ("verb", "fields", "cause"),
    [
        ("drop_out", {"reason": "spot notice"}, "dropped out: spot notice"),
        ("exit", {"status": 3}, "was lost|exited with status 3"),
        ("regroup", {"step": 5}, "asked for that"),
    ],
)
def test_a_rank_can_end_a_generation(job, verb, fields, cause):
    elastic = Elastic(job, [0, 1, 2], least=2)
    a, b, c = job.workers
    check_regrouping(elastic.interrupt(a, lambda: a.send(verb, **fields)), cause)
    regroup([b, c], 4, 4)
    elastic.seat([a, b, c] if verb == "regroup" else [b, c], step=fields.get("step", 4))
    if verb == "drop_out":
        a.reply(verb).check()
        job.shut_down([a])[0].check_failed("CANCELLED", cause)
    elastic.finish([job.scheduler])


@pytest.mark.parametrize("least", [2, 3])
def test_after_a_shutdown_the_rest_go_on_if_they_are_enough(job, least):
    elastic = Elastic(job, [0, 1, 2], least=least)
    a, b, c = job.workers
    for reply in elastic.interrupt(c, c.shutdown):
        reply.check_failed("LEFT")
    regroup([a, b], 2, 2)
    c.reply("shutdown")
    if least == 2:
        elastic.seat([a, b], generation=2)
        elastic.finish([job.scheduler])
        return
    for worker in (a, b):
        worker.joined().check_failed("LEFT", "fewer than 3", "bpsr_drop_out")


def test_too_few_give_up_after_the_join_timeout(job):
    elastic = Elastic(job, [0, 1], servers=1, least=2, BPSR_JOIN_TIMEOUT=3)
    a, b = job.workers
    check_regrouping(elastic.interrupt(b))
    regroup([a], 1)
    cause = r"didn't regroup within 3 s .* 1 of 2 ranks \(BPSR_MIN_SIZE\)"
    a.joined().check_failed("TIMEOUT", cause)
    job.scheduler.check_failed(cause)
    job.servers[0].check_failed(cause)


def test_a_rank_that_never_regroups_is_left_behind(job):
    elastic = Elastic(job, [0, 1, 2], BPSR_OP_TIMEOUT=3)
    a, b, c = job.workers
    check_regrouping(elastic.interrupt(c))
    regroup([a], 1)
    elastic.seat([a], generation=2)
    regroup([b], 2)
    b.joined().check_failed("TIMEOUT", "didn't regroup within 3 s")


@pytest.mark.parametrize("moment", ["running", "computing", "regrouping"])
@pytest.mark.parametrize("end", ["scheduler", "abort"])
def test_what_ends_the_job(job, end, moment):
    if (end, moment) == ("scheduler", "running"):
        job.settings["BPSR_PEER_TIMEOUT"] = 3
    elastic = Elastic(job, [0, 1, 2], servers=1)
    a, b, c = job.workers
    if moment != "running":
        check_regrouping(elastic.interrupt(c))
    if moment == "regrouping":
        regroup([a], 1)
    if end == "scheduler":
        job.scheduler.kill()
        cause = "lost the scheduler"
        c.kill()  # Until then a job that runs needs none.
    else:
        b.send("abort", reason="diverged")
        cause = "diverged|lost the scheduler" if moment == "regrouping" else "diverged"
        job.scheduler.check_failed("diverged")
    if moment != "regrouping":
        wait_until(lambda: not a.tcp_sockets(), "a to hear of it")
        regroup([a], 1)
    a.joined().check_failed("PEER", cause)
    if moment == "running":
        job.servers[0].check_failed(cause if end == "abort" else "no scheduler")


def test_a_rank_that_is_stuck_does_not_inherit_the_job_from_those_that_timed_out(job):
    Elastic(job, [0, 1], servers=1)
    punctual, _ = job.workers
    punctual.start([job.make.push_pull(9, timeout_ms=50)[0]])
    punctual.started()
    cause = "no matching call from rank 1"
    punctual.results()[0].check_failed("TIMEOUT", cause)
    punctual.send("drop_out", reason="raised")
    for daemon in job.daemons:
        daemon.check_failed(cause)


def test_a_job_may_regroup_after_a_timeout(job):
    elastic = Elastic(job, [0, 1], servers=1)
    punctual, late = job.workers
    punctual.start([job.make.push_pull(9, timeout_ms=50)[0]])
    punctual.started()
    punctual.results()[0].check_failed("TIMEOUT")
    regroup([punctual, late], 1, 1)
    elastic.seat([punctual, late], generation=2, step=1)


def test_newcomers_never_go_on_without_the_state(job):
    elastic = Elastic(job, [0])
    (old,) = job.workers
    new = elastic.add_worker(1)
    elastic.await_newcomers(1)
    regroup([old], 50)
    elastic.seat([old, new], step=50, holder=0, behind=1)
    check_regrouping(elastic.interrupt(old))
    regroup([new], NO_STEP)
    new.joined().check_failed("PEER", "every rank that held the job's state was lost")
    job.scheduler.check_failed("checkpoint")


def test_a_bad_or_late_newcomer_harms_nobody(job):
    job.settings["BYTEPS_PARTITION_BYTES"] = 65536
    elastic = Elastic(job, [0, 1], least=2)
    stray = elastic.add_worker(2, BPSR_MIN_SIZE=3)
    stray.joined().check_failed("CONFIG", "is 3 on a worker", "set it to 2 on the worker")
    odd = elastic.add_worker(2, BYTEPS_PARTITION_BYTES=32768)
    odd.joined().check_failed("CONFIG", "BYTEPS_PARTITION_BYTES")
    assert elastic.admit() == ["OK"] * 2
    dying = elastic.add_worker(2)
    elastic.await_newcomers(1)
    dying.kill()
    elastic.await_newcomers(0)
    late = elastic.add_worker(2)
    elastic.await_newcomers(1)
    job.workers[0].send("regroup", step=-2)
    job.workers[0].joined().check_failed("ARGUMENT", "BPSR_NO_STEP")
    elastic.finish([job.scheduler])
    late.joined().check_failed("LEFT", "ended before this worker was admitted")


def start_on_lab(lab, job, servers):
    """Its two workers are on host 0, with the scheduler, and its servers on host 1."""
    job.use_scheduler(machines=2, servers=servers, host=lab.address(0), port=9000)
    job.settings |= {"BPSR_TOKEN": "secret", "BPSR_MIN_SIZE": 2}
    job.add_scheduler(on(lab, 0))
    for _ in range(servers):
        job.add_server(on(lab, 1))
    for machine in range(2):
        job.add_worker(on(lab, 0), DMLC_WORKER_ID=machine)
    job.assemble()


def test_a_newcomer_that_compresses_otherwise_is_turned_away(lab, job):
    start_on_lab(lab, job, servers=1)
    job.add_worker(on(lab, 2), DMLC_WORKER_ID=2, BPSR_COMPRESSION="fp16")
    job.workers.pop().joined().check_failed("CONFIG", "BPSR_COMPRESSION")
    job.check_it_works()
    assert "regrouping" not in job.scheduler.said()


@pytest.mark.parametrize("fault", ["can't reach", "can't be reached"])
def test_a_newcomer_that_is_cut_off_is_turned_away_before_the_job_hears_of_it(lab, job, fault):
    start_on_lab(lab, job, servers=1)
    if fault == "can't reach":
        block(lab, 2, 1, "refused")
        stray = job.add_worker(on(lab, 2), DMLC_WORKER_ID=2)
        cause = rf"pid {stray.pid}\) can't reach server 0"
    else:
        stray = job.add_worker(on(lab, 2), DMLC_WORKER_ID=2, DMLC_NODE_HOST=lab.address(1))
        cause = rf"rank \d .* can't reach a worker .*pid {stray.pid}"
    job.workers.pop().joined().check_failed("PEER", cause)
    assert [reply.status for reply in everywhere(job.workers, "admit")] == ["OK"] * 2
    job.check_it_works()
    assert "regrouping" not in job.scheduler.said()


def test_a_server_that_persists_keeps_its_place_when_a_job_turns_it_down(lab, job):
    job.use_scheduler(machines=2, servers=1, host=lab.address(0), port=9000)
    job.settings |= {"BPSR_TOKEN": "secret", "BPSR_MIN_SIZE": 2}
    job.add_scheduler(on(lab, 0), BPSR_LOG_LEVEL="info")
    server = job.add_server(on(lab, 1), BPSR_PERSIST=1, DMLC_NODE_HOST=lab.address(2))
    for machine in range(2):
        job.add_worker(on(lab, 0), DMLC_WORKER_ID=machine)
    job.assemble()
    server.wait_to_say("can't reach server 0")
    job.check(job.make.push_pull(70_001))
    assert job.scheduler.said().count(f"pid {server.pid}) joined") == 1


def test_a_server_that_is_still_on_trial_does_not_hold_up_the_next_generation(lab, job):
    start_on_lab(lab, job, servers=0)
    block(lab, 0, 2, "silent")
    server = job.add_server(on(lab, 1), DMLC_NODE_HOST=lab.address(2), BPSR_LOG_LEVEL="info")
    server.wait_to_say("sums for 2 ranks")
    regroup(job.workers, 1, 1)
    for worker in job.workers:
        worker.joined().check()
    assert job.facts("generation") == [2, 2]
    job.check(job.make.push_pull(70_001))


def test_a_drain_that_has_to_wait_carries_over_into_the_next_generation(job):
    job.settings["BPSR_EMBED_SERVER"] = 0
    elastic = Elastic(job, [0, 1], servers=1)
    (old,) = job.servers
    old.process.terminate()
    old.wait_to_say("can't drain yet")
    regroup(job.workers, 1, 1)
    elastic.seat(job.workers[:], generation=2, servers=1)
    assert old.process.poll() is None
    new = job.add_server()
    assert old.exit_status() == 0
    regroup(job.workers, 2, 2)
    elastic.seat(job.workers[:], generation=3, servers=1)
    elastic.finish([job.scheduler, new])


def test_a_newcomer_for_which_a_server_lacks_descriptors_goes_and_the_server_stays(job, sanitized):
    if sanitized:
        pytest.skip("the sanitizers need descriptors of their own")
    job.settings |= {"BPSR_CORES": 4, "BPSR_TOKEN": "secret"}
    elastic = Elastic(job, [0, 1], servers=1)
    (server,) = job.servers
    newcomer = elastic.add_worker(2)
    elastic.await_newcomers(1)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (len(server.descriptors()) + 1,) * 2)
    regroup(job.workers, 1, 1)
    newcomer.joined().check_failed("RESOURCE", "out of descriptors")
    elastic.seat(job.workers[:], servers=1)


def test_a_newcomer_gives_up_the_schedulers_last_descriptor_to_the_survivors(job, sanitized):
    if sanitized:
        pytest.skip("the sanitizers need descriptors of their own")
    job.settings["BPSR_TOKEN"] = "secret"
    elastic = Elastic(job, [0, 1])
    newcomer = elastic.add_worker(2)
    elastic.await_newcomers(1)
    limit = len(job.scheduler.descriptors())
    resource.prlimit(job.scheduler.pid, resource.RLIMIT_NOFILE, (limit, limit))
    regroup(job.workers, 1, 1)
    elastic.seat(job.workers[:], generation=2)
    newcomer.joined().check_failed("RESOURCE", "out of descriptors")


def test_a_limit_that_every_generation_would_pass_ends_the_job(job):
    job.settings |= {"BPSR_EMBED_SERVER": 0, "BPSR_SERVER_MEMORY": "8M"}
    Elastic(job, [0, 1], servers=1)
    for (reply,) in job.run(by_rank([Weights(job.make, "w", 4 * MIB).share()])):
        reply.check_failed("RESOURCE", "BPSR_SERVER_MEMORY")
    job.scheduler.check_failed("BPSR_SERVER_MEMORY")


def test_the_first_generation_settles_for_the_minimum_in_the_end(job):
    job.use_scheduler(3, 1)
    job.settings["BPSR_MIN_SIZE"] = 2
    for machine in (0, 2):
        job.add_worker(DMLC_WORKER_ID=machine)
    job.add_scheduler(BPSR_JOIN_TIMEOUT=3)
    job.assemble()
    job.check_it_works()


def test_a_job_that_is_not_elastic_says_so(job):
    job.add_worker(BPSR_MIN_SIZE=1).joined().check_failed("CONFIG", "start bpsr-sched --min-size")
    job.workers.clear()
    job.start(1)
    job.add_worker(BPSR_MIN_SIZE=1).joined().check_failed("CONFIG", "unset on the scheduler")
    job.workers.pop()
    assert [job.facts(name) for name in ("generation", "step")] == [[0], [NO_STEP]]
    everywhere(job.workers, "admit")[0].check()
    regroup(job.workers, 1)
    job.workers[0].joined().check_failed("CONFIG", "isn't elastic")
    job.check_it_works()


def run_attempt(job, size):
    job.workers.clear()
    for rank in range(size):
        job.add_worker(RANK=rank, WORLD_SIZE=size, DMLC_WORKER_ID=rank, DMLC_NUM_WORKER=None)


@pytest.mark.parametrize("least", [None, 2], ids=["plain", "elastic"])
def test_persistent_daemons_serve_jobs_of_any_size_however_they_end(job, least):
    job.use_scheduler(5, 2)
    job.settings["BYTEPS_FORCE_DISTRIBUTED"] = 1
    job.add_scheduler(BPSR_PERSIST=1, BPSR_MIN_SIZE=least)
    for _ in range(2):
        job.add_server(BPSR_PERSIST=1, BPSR_JOIN_TIMEOUT=0.1)
    for number, (size, end) in enumerate([(3, "abort"), (2, "finish"), (4, "kill"), (3, "finish")]):
        run_attempt(job, size)
        job.assemble()
        assert job.facts("servers") == [2] * size
        job.check(job.make.push_pull(70_001), job.make.barrier())
        if end == "abort":
            job.workers[0].send("abort", reason="on purpose")
            job.scheduler.wait_to_say("failed: .*on purpose")
            job.workers[0].reply("abort")
        if end == "kill":
            job.workers.pop().kill()
            job.scheduler.wait_to_say("was lost")
        assert {reply.status == "OK" for reply in job.shut_down()} == {end == "finish"}
        wait_until(
            lambda ended=number + 1: len(re.findall(ENDED, job.scheduler.said())) == ended,
            "the job to end",
        )
    assert all(node.process.poll() is None for node in job.daemons)


def test_a_worker_that_came_early_for_the_next_job_has_the_join_timeout_too(job):
    job.settings["BPSR_EMBED_SERVER"] = 0
    elastic = Elastic(job, [0, 1], servers=1, least=2, BPSR_PERSIST=1, BPSR_JOIN_TIMEOUT=3)
    a, b = job.workers
    job.shut_down([a])[0].check()
    early = elastic.add_worker(0)
    job.scheduler.wait_to_say(f"{early.pid}. joined")
    job.shut_down([b])[0].check()
    early.joined().check_failed("TIMEOUT", "didn't assemble within 3 s")


def test_a_server_that_dies_between_jobs_harms_nobody(job):
    job.use_scheduler(None, 1)
    job.settings["BYTEPS_FORCE_DISTRIBUTED"] = 1
    job.add_scheduler(BPSR_PERSIST=1, BPSR_LOG_LEVEL="info")
    lost, kept = job.add_server(), job.add_server()
    for server in (lost, kept):
        job.scheduler.wait_to_say(f"{server.pid}. joined")
    lost.kill()
    job.scheduler.wait_to_say(f"{lost.pid}. is gone")
    run_attempt(job, 2)
    job.assemble()
    assert job.facts("servers") == [1, 1]
    job.check(job.make.push_pull(70_001))
    assert "failed" not in job.scheduler.said()


def test_a_job_starts_beside_another_of_its_name_and_servers_outlive_their_scheduler(job):
    job.use_scheduler(None, 1)
    job.settings["BYTEPS_FORCE_DISTRIBUTED"] = 1
    job.add_scheduler(BPSR_PERSIST=1)
    server = job.add_server(BPSR_PERSIST=1)
    run_attempt(job, 2)
    job.assemble()
    first = job.workers[:]
    calls_by_rank = by_rank([job.make.push_pull(1000)])
    run_attempt(job, 3)
    job.assemble()
    for worker, calls in zip(first, calls_by_rank, strict=True):
        worker.start(calls)
    for worker in first:
        worker.started()
        worker.results()[0].check()
    job.shut_down(first)
    job.check(job.make.push_pull(70_001))

    job.scheduler.kill()
    job.shut_down()
    job.add_scheduler()
    run_attempt(job, 2)
    job.assemble()
    job.check(job.make.push_pull(70_001))
    assert re.search("(?s)lost the scheduler.*has a scheduler again", server.said())
