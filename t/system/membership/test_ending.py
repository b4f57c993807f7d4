"""Jobs that end well, however their ranks go about it."""

import time

import pytest
from harness import OWN_FLAGS
from operations import MIB, by_rank

SHAPES = pytest.mark.parametrize(
    "shape",
    [{"servers": 3}, {"servers": 1}, {"embedded": True}],
    ids=["servers-alone", "servers-and-workers", "no-daemon"],
)


@SHAPES
@pytest.mark.parametrize("busy", [True, False], ids=["after-work", "without-a-tensor"])
@pytest.mark.parametrize("polite", [[0, 1, 2], [1], []], ids=["shutdown", "some-return", "return"])
def test_daemons_exit_well_once_the_workers_have_finished(job, shape, busy, polite):
    job.start(3, **shape)
    if busy:
        job.check(job.make.push_pull(100_000))
    for rank, worker in enumerate(job.workers):
        if rank in polite:
            worker.shutdown()
        worker.end_input()
    for rank in polite:
        job.workers[rank].reply("shutdown").check()
    assert [node.exit_status() for node in job.nodes] == [0] * len(job.nodes)
    assert not any("warning" in node.said() for node in job.nodes)


@pytest.mark.parametrize("how", ["shutdown", "return"])
def test_a_rank_that_finishes_first_keeps_its_roles_serving(job, engine, how):
    """Rank 0, the root, may be done while the scheduler and a server in it are still needed."""
    job.start(3, embedded=True, **engine)
    job.submit(by_rank([job.make.push_pull(MIB), job.make.broadcast(4 * MIB, 0)]))
    host, *others = job.workers
    for reply in host.results():
        reply.check()
    if how == "shutdown":
        host.shutdown()
    host.end_input()
    for worker in others:
        for reply in worker.results():
            reply.check()
    time.sleep(0.1)
    assert host.process.poll() is None
    for reply in job.shut_down(others):
        reply.check()
    if how == "shutdown":
        host.reply("shutdown").check()
    assert host.exit_status() == 0


def test_a_rank_that_hosts_nothing_leaves_without_waiting(job):
    job.start(2, servers=2)
    job.check(job.make.push_pull(100_000))
    for worker in job.workers:
        assert all(daemon.process.poll() is None for daemon in job.daemons)
        job.shut_down([worker])[0].check()
    assert [daemon.exit_status() for daemon in job.daemons] == [0, 0, 0]


def test_a_rank_that_exits_with_an_error_fails_the_job(job):
    job.start(2, servers=1)
    failing, other = job.workers
    failing.send("exit", status=3)
    assert failing.exit_status() == 3
    for daemon in job.daemons:
        daemon.check_failed(f"rank 0 .*pid {failing.pid}")
    other.start([job.make.barrier()[1]])
    other.started()
    other.results()[0].check_failed("PEER", f"rank 0 .*pid {failing.pid}")
    job.shut_down([other])


@pytest.mark.parametrize("where", ["alone", "one-machine", "rank-0"])
def test_ranks_can_join_again_straight_after_shutdown(job, io, where):
    job.settings["BPSR_IO"] = io
    if where == "rank-0":
        machines = [0, 1, 1]
        job.start(machines, embedded=True)
    else:
        machines = [0] if where == "alone" else [0, 0, 0]
        for rank in range(len(machines)):
            job.add_worker(BYTEPS_LOCAL_RANK=rank, BYTEPS_LOCAL_SIZE=len(machines))
        job.assemble(machines)
    descriptors = []
    for _ in range(5):
        job.check(job.make.push_pull(100_000, name="gradient"))
        # test_rdma.py counts a provider's.
        descriptors.append([len(worker.descriptors(OWN_FLAGS)) for worker in job.workers])
        for worker in job.workers:
            worker.shutdown()
            worker.init()
        for worker in job.workers:
            worker.reply("shutdown").check()
        job.assemble(machines)
    job.check_it_works()
    assert descriptors[-1] == descriptors[0]


def test_a_process_can_join_a_new_job_after_a_failed_one(job):
    job.start(2, embedded=True)
    survivor, victim = job.workers
    victim.kill()
    survivor.start([job.make.barrier()[0]])
    survivor.started()
    survivor.results()[0].check_failed("PEER", "rank 1")
    survivor.shutdown()
    survivor.reply("shutdown").check_failed("PEER", "rank 1")
    survivor.init()
    job.workers.remove(victim)
    job.add_worker(RANK=1, WORLD_SIZE=2, DMLC_WORKER_ID=1)
    job.assemble()
    job.check_it_works()
