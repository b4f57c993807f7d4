"""A job outlives its servers, its scheduler and its connections, and no result changes."""

import dataclasses
import json

import numpy as np
import pytest
import reference
from facts import about
from harness import RDMA, wait_until
from metrics import scrape
from operations import MIB, by_rank
from processes import run
from states import Weights

SHAPES = {"last-server": (3, 1), "one-of-three": (2, 3), "shared-machines": ([0, 0, 1, 1], 2)}


def everything(job):
    make = job.make
    sums = [make.push_pull(MIB, name=f"layer.{n}", priority=-n) for n in range(3)]
    return [*sums, make.broadcast(MIB, 1), make.push_pull(77, name="small"), make.barrier()]


def harm_mid_operation(job, harm):
    """All ranks but the last have pushed, so servers hold their data."""
    *calls, last = by_rank(everything(job))
    for worker, own in zip(job.workers, calls, strict=False):
        worker.start(own)
        worker.started()
    job.workers[-1].start(last)
    job.workers[-1].started()
    harm()
    job.check_results()


def end_well(job, *daemons):
    job.check(*everything(job))
    for reply in job.shut_down():
        reply.check()
    assert [node.exit_status() for node in daemons] == [0] * len(daemons)


def losses(job):
    command = [job.build / "bpsr-status", "--interval", "20ms", "--json"]
    seen = run(*command, "--pid", job.scheduler.pid, bare=True).stdout
    return json.loads(seen)["losses"]


def restart_scheduler(job):
    job.add_scheduler(BPSR_LOG_LEVEL="info").wait_to_say("although its scheduler was restarted")


@pytest.mark.parametrize("shape", SHAPES)
def test_every_server_is_killed_mid_operation(job, engine, shape):
    port = job.reserve_port()
    job.start(*SHAPES[shape], **engine, BPSR_METRICS_PORT=port)
    for server in job.servers:
        harm_mid_operation(job, server.kill)
        job.scheduler.wait_to_say(rf"goes on, although.*pid {server.pid}\)")
    count, seen = len(job.servers), losses(job)
    assert seen["servers"] == len(seen["latest"]) == job.scheduler.said().count("was lost") == count
    assert scrape(port)["bpsr_losses_total", "server", None] == count
    end_well(job, job.scheduler)


@pytest.mark.slow
def test_a_server_that_was_stopped_does_no_harm_when_it_wakes(job, io):
    job.start(2, servers=2, BPSR_IO=io, BPSR_PEER_TIMEOUT=3)
    sleeper, other = job.servers
    harm_mid_operation(job, sleeper.stop)
    job.scheduler.wait_to_say(rf"goes on, although.*pid {sleeper.pid}\)")
    harm_mid_operation(job, sleeper.resume)
    end_well(job, job.scheduler, other)


def test_workers_that_may_not_sum_wait_for_another_server(job):
    job.start(2, servers=1, BPSR_EMBED_SERVER=0)
    job.servers[0].kill()
    job.submit(by_rank(everything(job)))
    successor = job.add_server()
    job.check_results()
    end_well(job, job.scheduler, successor)


@pytest.mark.parametrize("shape", SHAPES)
def test_weights_lose_no_update_with_their_servers_and_apply_none_twice(job, shape):
    job.start(*SHAPES[shape])
    weights = Weights(job.make, "w", MIB, whole_numbers=True)
    job.check(weights.share())
    for server in job.servers:
        job.submit([[weights.update(is_racing=True) for _ in range(3)] for _ in job.workers])
        server.kill()
        job.check_results()
        job.workers[0].start([weights.update()])
        job.workers[0].started()
        job.workers[0].results()[0].check()
    end_well(job, job.scheduler)


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float32", "float64"])
def test_weights_are_restored_though_each_ranks_updates_sum_to_far_more(job, kind):
    job.start(2, servers=1)
    weights = Weights(job.make, "w", 3000, kind)
    zeros = np.zeros(3000, reference.TYPES[kind])
    job.check([dataclasses.replace(call, values=zeros, expected=zeros) for call in weights.share()])
    weights.held = zeros
    # A rank's own sum would overflow float16, and in float32 would round the last away.
    for worker, step in [(0, 49152), (1, -49152)] * 3 + [(0, 2**-14)]:
        job.workers[worker].start([weights.update(np.full_like(zeros, step))])
        job.workers[worker].started()
        job.workers[worker].results()[0].check()
    job.servers[0].kill()
    job.scheduler.wait_to_say("goes on with 0 servers")
    job.workers[1].start([weights.update(zeros)])
    job.workers[1].started()
    job.workers[1].results()[0].check()
    assert (weights.held == 2**-14).all()


@pytest.mark.skipif(RDMA is not None, reason="a fabric's data doesn't cross the connections")
@pytest.mark.parametrize("who", ["server", "worker", "scheduler"])
def test_connections_that_are_reset_mid_operation_are_resumed(job, engine, who):
    job.start(3, servers=1, **engine, BPSR_SHM=0)
    victim = {"server": job.servers[0], "worker": job.workers[1], "scheduler": job.scheduler}[who]
    counts = []
    for _ in range(3):
        harm_mid_operation(job, lambda: counts.append(victim.reset_connections()))
    end_well(job, *job.daemons)
    assert job.total("*", "connections_resumed") > 0 < counts[0]
    assert "goes on" not in job.scheduler.said()


def test_a_job_runs_and_ends_without_its_scheduler(job, engine):
    job.start([0, 0, 1], servers=1, **engine)
    harm_mid_operation(job, job.scheduler.kill)
    end_well(job, *job.servers)


def test_a_new_scheduler_takes_over_and_servers_come_and_go_again(job, engine):
    job.start([0, 0, 1], servers=2, **engine)
    harm_mid_operation(job, job.scheduler.kill)
    restart_scheduler(job)
    harm_mid_operation(job, job.servers[0].kill)
    newcomer = job.add_server()
    job.scheduler.wait_to_say(rf"pid {newcomer.pid}\)")
    wait_until(lambda: losses(job)["servers"] == 1, "word of the server")
    assert losses(job)["schedulers"] == 1
    end_well(job, job.scheduler, *job.servers[1:])


def test_a_server_that_dies_while_there_is_no_scheduler_waits_for_the_next(job):
    job.start(2, servers=2)
    job.scheduler.kill()
    job.servers[0].kill()
    job.submit(by_rank(everything(job)))
    job.workers[0].wait_to_say("waiting for a scheduler")
    restart_scheduler(job)
    job.check_results()
    end_well(job, job.scheduler, job.servers[1])


@pytest.mark.parametrize("servers", [0, 3])
def test_a_rank_that_dies_while_there_is_no_scheduler_is_named(job, servers):
    job.start(3, servers)
    job.check(job.make.push_pull(MIB))
    job.scheduler.kill()
    for node in job.nodes[1:]:
        node.wait_to_say("lost the scheduler")
    job.workers.pop().kill()
    for (reply,) in job.run(by_rank([job.make.push_pull(MIB)])[:2]):
        reply.check_failed("PEER", about("rank 2", "lost"))
    job.shut_down()
    for server in job.servers:
        server.check_failed("rank 2")
