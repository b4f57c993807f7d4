"""A stated limit, or the system's, gives a clear error and nothing wrong."""

import re
import resource
import socket

import pytest
from facts import about
from harm import last_word, launch, wait_until_running
from operations import MIB, by_rank

# The shape of the job, and the victim's place among its processes.
VICTIMS = {
    "scheduler": ("shared-machines", 0),
    "server": ("shared-machines", 1),
    "rank": ("shared-machines", 2),
    "embedding-rank-0": ("no-daemon", 0),
}
SHORTAGE = "out of descriptors|Too many open files|out of memory|can't start . reactors"
NOT_LOADED = 127


def run_short(job, who, limit):
    """Runs a job with one process under a limit, and tells whether that was too little."""
    shape, place = VICTIMS[who]
    job.settings |= {"TRAINER_STEPS": 2, "BPSR_CORES": 2, "BPSR_COUNTERS_DIR": None}
    launch(job, shape, {place: ["prlimit", limit]})
    victim = job.nodes[place]
    if victim.exit_status() == NOT_LOADED:
        return True
    cause = last_word(victim)
    if cause is None:
        assert [last_word(node) for node in job.nodes] == [None] * len(job.nodes)
        return False
    assert re.search(SHORTAGE, cause), limit
    # Before the job has begun, the rest may not know of the victim, and just wait for it.
    if any("back end" in node.said() for node in job.nodes):
        for node in job.nodes:
            last_word(node)
    return True


@pytest.mark.parametrize("who", VICTIMS)
def test_running_out_of_descriptors_at_any_point_is_an_error(new_job, io, sanitized, who):
    if sanitized:
        pytest.skip("the sanitizers need descriptors of their own")
    for limit in range(4, 100):
        job = new_job()
        job.settings["BPSR_IO"] = "auto" if io == "uring" else io
        was_short = run_short(job, who, f"--nofile={limit}")
        job.close()
        if not was_short:
            break
    assert 8 < limit < 99


@pytest.mark.slow
@pytest.mark.parametrize("who", VICTIMS)
def test_running_out_of_memory_at_any_point_is_an_error(new_job, io, sanitized, who):
    if sanitized:
        pytest.skip("the sanitizers can't run under a limit on memory")
    shape, place = VICTIMS[who]
    job = new_job()
    job.settings |= {"BPSR_IO": io, "BPSR_CORES": 2}
    launch(job, shape)
    wait_until_running(job)
    enough = job.nodes[place].memory("VmData")
    job.close()
    # The pools grow by 1 MiB at a time, and a thread's stack takes 8.
    shortfalls = [*range(0, 14 * MIB, MIB), 16 * MIB, 24 * MIB]
    outcomes = []
    for shortfall in [n for n in shortfalls if n < enough - 6 * MIB]:
        job = new_job()
        job.settings["BPSR_IO"] = "auto" if io == "uring" else io
        outcomes.append(run_short(job, who, f"--data={enough - shortfall}"))
        job.close()
    assert any(outcomes)


@pytest.mark.parametrize("who", ["server", "rank"])
def test_a_node_that_runs_out_of_memory_mid_job_is_named(job, io, sanitized, who):
    if sanitized:
        pytest.skip("the sanitizers can't run under a limit on memory")
    job.start(2, servers=1, BPSR_IO=io, BPSR_CORES=2)
    victim = job.servers[0] if who == "server" else job.workers[1]
    calls = by_rank([job.make.push_pull(MIB)])
    # The buffers first: it is the library that is to find no memory.
    for worker, own in zip(job.workers, calls, strict=True):
        worker.prepare(own)
        worker.send("flood", count=0)
        worker.reply("flood").check()
    resource.prlimit(victim.pid, resource.RLIMIT_DATA, (victim.memory("VmData"),) * 2)
    causes = [about(f"pid {victim.pid}", "out of memory")]
    for worker in job.workers:
        worker.start([])
        worker.started()
    if who == "server":
        job.check_results()
        job.scheduler.wait_to_say(f"goes on.*pid {victim.pid}")
        assert [reply.status for reply in job.shut_down()] == ["OK"] * 2
        return
    for worker in job.workers:
        worker.results()[0].check_failed("RESOURCE", "out of memory")
    for reply in job.shut_down():
        reply.check_failed("RESOURCE", *causes)
    for daemon in job.daemons:
        daemon.check_failed(*causes)


def test_a_running_job_needs_no_more_descriptors(job, io):
    job.start(2, servers=1, BPSR_IO=io, BPSR_COUNTERS_DIR=None)
    for daemon in job.daemons:
        address = daemon.listening()[0]
        before = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, before[1]))
        with socket.create_connection(address):
            daemon.wait_to_say("out of descriptors")
            job.check(job.make.push_pull(MIB))
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, before)
    job.check_it_works()


@pytest.mark.parametrize("filling", ["slots", "pieces"])
def test_a_server_refuses_to_hold_more_than_its_limit(job, engine, filling):
    job.start(2, servers=1, **engine, BPSR_EMBED_SERVER=0, BPSR_SERVER_MEMORY="96K")
    job.check(job.make.push_pull(100), job.make.barrier(), steps=200)
    early = job.workers[0]
    if filling == "slots":
        early.start([job.make.barrier()[0]] * 1000)
    else:
        early.start([job.make.push_pull(MIB)[0]])
    early.started()
    causes = [
        about("server 0", rf"pid {job.servers[0].pid}\)\D*failed"),
        "BPSR_SERVER_MEMORY.*raise",
    ]
    early.results()[0].check_failed("RESOURCE", *causes)
    for daemon in job.daemons:
        daemon.check_failed(*causes)


def test_too_long_a_name_is_refused_and_the_next_call_works(job):
    job.start(2, servers=1)
    job.check(job.make.push_pull(100, name="n" * 4096))
    for (reply,) in job.run(by_rank([job.make.push_pull(100, name="n" * 4097)])):
        reply.check_failed("ARGUMENT", "name", "4096 bytes")
    job.check_it_works()


def footprint(job):
    return [(node.memory("VmRSS"), len(node.descriptors())) for node in job.nodes]


def flood(job, count, fresh):
    for worker in job.workers:
        worker.send("flood", count=count, fresh=fresh)
    return [worker.reply("flood") for worker in job.workers]


def check_growth(job, before, most_bytes):
    for node, old, new in zip(job.nodes, before, footprint(job), strict=True):
        assert new[0] - old[0] <= most_bytes(node), node.name
        assert new[1] == old[1], node.name


def warm_up(job, ranks, sanitized):
    if sanitized:
        pytest.skip("the sanitizers keep freed memory, and are too slow for so many")
    job.start(ranks, servers=1, BPSR_CORES=1)
    flood(job, 20_000, fresh=False)
    return footprint(job)


def flood_with_millions(job, millions, fresh):
    for _ in range(10 * millions):
        for reply in flood(job, 100_000, fresh):
            reply.check()


@pytest.mark.slow
def test_a_million_operations_under_one_name_leave_every_role_flat(job, sanitized):
    before = warm_up(job, 2, sanitized)
    flood_with_millions(job, 1, fresh=False)
    check_growth(job, before, lambda node: 2 * MIB)
    job.finish()


@pytest.mark.slow
def test_millions_of_fresh_names_leave_the_daemons_flat_and_meet_a_limit(job, sanitized):
    before = warm_up(job, 1, sanitized)
    flood_with_millions(job, 2, fresh=True)
    check_growth(job, before, lambda node: 2 * MIB + (node in job.workers) * 2_000_000 * 72)
    (reply,) = flood(job, 100_000, fresh=True)
    reply.check_failed("RESOURCE", rf"{2**21}\D*names", "same")
    for daemon in job.daemons:
        daemon.check_failed(rf"{2**21}\D*names")
