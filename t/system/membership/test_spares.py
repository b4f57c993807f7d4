"""Servers come to a running job and drain from it, and no call notices."""

import concurrent.futures
import datetime
import itertools
import re
import signal

import pytest
from gradients import Gradient
from harness import wait_until
from hosts import block, on
from operations import MIB, by_rank
from states import Weights


def servers_seen(worker):
    worker.send("describe")
    return worker.joined().facts["servers"]


def wait_for_servers(job, count):
    for worker in job.workers:
        wait_until(lambda w=worker: servers_seen(w) == count, f"the job to have {count} servers")


def drain(job, *servers):
    for server in servers:
        server.process.send_signal(signal.SIGTERM)
    for server in servers:
        assert server.exit_status() == 0, server.said()
        job.servers.remove(server)


@pytest.mark.parametrize(("ranks", "cores"), [(3, 3), ([0, 0, 1, 1, 1], 1)], ids=["3", "2x"])
def test_residuals_and_weights_keep_their_bits_through_every_change(job, io, ranks, cores):
    job.start(ranks, BPSR_IO=io, BPSR_CORES=cores)
    gradients = [
        Gradient(job, "a", "onebit", 150_001, momentum=0.9),
        Gradient(job, "b", "topk:0.02", 90_001, "float16", "sum"),
        Gradient(job, "c", "dithering:4", 40_001),
    ]
    weights = Weights(job.make, "w", 100_001)
    job.check(weights.share())
    rates = iter([0.1, 0.07, 0.2, 0.05] * 9)

    def step_during(change):
        """The last rank is late, so the others' calls are waiting when the change comes."""
        rate = next(rates)
        calls = by_rank([*(g.step(rate) for g in gradients), job.make.push_pull(200_001)])
        calls[0].append(weights.update())
        for worker, own in zip(job.workers, calls, strict=True):
            if worker is job.workers[-1]:
                change()
            worker.start(own)
            worker.started()
        job.check_results()

    def add(count):
        for _ in range(count):
            job.add_server()
        wait_for_servers(job, len(job.servers))

    step_during(lambda: None)
    step_during(lambda: add(1))
    step_during(lambda: add(3))
    first = job.workers[0]
    wait_until(
        lambda: (servers_seen(first), first.facts["embedded_servers"]) == (4, 0),
        "the ranks to hand the last of their state over",
    )
    step_during(lambda: None)
    step_during(lambda: drain(job, job.servers[1]))
    step_during(lambda: drain(job, *job.servers))
    step_during(lambda: None)
    job.finish()
    assert all(job.total(f"server-{number}", "summed_bytes") for number in range(4))
    assert job.total("server-*", "handed_over_bytes") > 0


def test_operations_in_full_flow_survive_servers_that_come_and_go(job, io):
    job.start([0, 0, 1], servers=1, BPSR_IO=io, BPSR_CORES=2)
    make = job.make
    operations = [make.push_pull(MIB // 2), make.broadcast(100_001, 2), make.push_pull(7)]
    for _ in range(3):
        for worker, calls in zip(job.workers, by_rank(operations), strict=True):
            worker.start(calls, steps=12)
        job.add_server()
        drain(job, job.servers[0])
        for worker in job.workers:
            worker.started()
        job.check_results()
        wait_for_servers(job, 1)
    job.finish()


def test_residuals_and_weights_keep_their_bits_when_they_move_under_running_calls(job, io):
    job.start([0, 0, 1], servers=1, BPSR_IO=io, BPSR_CORES=2)
    gradient = Gradient(job, "a", "onebit", 150_001, momentum=0.9)
    weights = Weights(job.make, "w", 250_001)
    job.check(weights.share(), gradient.step())
    old = job.servers.pop()

    def step(change=None):
        calls = by_rank([gradient.step() for _ in range(2)])
        calls[1] += [weights.update() for _ in range(4)]
        job.submit(calls)
        if change is not None:
            change()
        job.check_results()

    step(job.add_server)
    wait_until(lambda: step() or servers_seen(job.workers[0]) == 2, "the server to be added")
    step(old.process.terminate)
    wait_until(lambda: step() or old.process.poll() is not None, "the server to drain")
    assert old.exit_status() == 0
    step()
    job.finish()
    assert job.total("server-0", "handed_over_bytes") >= 250_001 * 4


def test_a_deadline_does_not_restart_when_the_servers_change(job):
    job.start(2, servers=1, BPSR_EMBED_SERVER=0)
    punctual = job.workers[0]
    punctual.start([job.make.push_pull(9, timeout_ms=500)[0]])
    punctual.started()

    def replace_the_server():
        job.add_server()
        drain(job, job.servers[0])

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        replies = thread.submit(punctual.results)
        wait_until(lambda: replace_the_server() or replies.done(), "the call to time out")
    replies.result()[0].check_failed("TIMEOUT", "no matching call from rank 1")


def test_a_drain_that_would_not_fit_is_refused_until_there_is_room(job):
    job.start(2, servers=2, BPSR_EMBED_SERVER=0, BPSR_SERVER_MEMORY="8M", BPSR_CORES=1)
    tensors = [Weights(job.make, f"w{i}", MIB // 4) for i in range(9)]

    def update_all():
        for tensor in tensors:
            job.submit([[tensor.update()], []])
            job.check_results()

    for tensor in tensors:
        job.check(tensor.share())
    old = job.servers[0]
    old.process.terminate()
    old.wait_to_say("can't drain yet, because .*BPSR_SERVER_MEMORY")
    update_all()
    assert old.process.poll() is None
    job.add_server()
    drain(job, old)
    update_all()
    job.finish()


def test_a_server_drains_from_a_job_whose_rank_0_is_the_scheduler(job):
    """The first two ranks have summed in place before they hear of the change."""
    port, machines = job.reserve_port(), [0, 0, 1]
    job.settings["DMLC_NUM_SERVER"] = 1
    job.add_server(DMLC_PS_ROOT_URI="127.0.0.1", DMLC_PS_ROOT_PORT=port)
    for rank, machine in enumerate(machines):
        config = {"address": f"127.0.0.1:{port}", "rank": rank, "size": 3}
        job.add_worker(config=config, DMLC_WORKER_ID=machine)
    job.assemble(machines)
    compressed = Gradient(job, "a", "onebit", 50_001, momentum=0.9).step()
    calls = by_rank([job.make.push_pull(200_001, in_place=True), compressed])
    for worker, own in zip(job.workers, calls, strict=True):
        if worker is job.workers[-1]:
            drain(job, *job.servers)
        worker.start(own)
        worker.started()
    job.check_results()
    job.finish()


def test_a_worker_takes_over_from_a_server_that_has_its_port(job):
    job.use_scheduler(machines=1, servers=1)
    job.add_scheduler()
    job.settings |= {"BYTEPS_FORCE_DISTRIBUTED": 1, "DMLC_PORT": job.reserve_port()}
    job.add_server()
    for rank in range(2):
        job.add_worker(RANK=rank, WORLD_SIZE=2, DMLC_WORKER_ID=0)
    job.assemble([0, 0])
    drain(job, *job.servers)
    job.check_it_works()


def test_a_new_server_takes_its_share(job):
    job.start(3, BPSR_CORES=1)
    job.add_server()
    job.add_server()
    wait_for_servers(job, 2)
    job.check(job.make.push_pull(4 * MIB))
    job.finish()
    for server in ("server-0", "server-1"):
        assert job.total(server, "summed_bytes") == pytest.approx(16 * MIB * 4 / 11, rel=0.02)


def test_the_only_server_that_can_sum_drains_once_another_has_come(job):
    job.start(2, servers=1, BPSR_EMBED_SERVER=0)
    (old,) = job.servers
    old.process.send_signal(signal.SIGTERM)
    old.wait_to_say("can't drain yet, because nobody else can sum")
    job.check(job.make.push_pull(50_001))
    job.add_server()
    drain(job, old)
    job.check_it_works()


def test_a_server_says_why_it_stays_once_a_rank_has_left(job):
    job.start(2, servers=2)
    job.shut_down(job.workers[1:])[0].check()
    server = job.servers[0]
    server.process.send_signal(signal.SIGTERM)
    server.wait_to_say("can't drain yet, because a rank has shut down")
    job.shut_down(job.workers[:1])[0].check()
    assert server.exit_status() == 0
    assert server.said().count("can't drain yet") == 1


def test_a_server_drains_at_once_from_a_job_that_has_not_assembled(job):
    job.use_scheduler(machines=2, servers=1)
    for scheduler_runs in (False, True):
        if scheduler_runs:
            job.add_scheduler(BPSR_LOG_LEVEL="info")
        server = job.add_server(BPSR_LOG_LEVEL="debug")
        if scheduler_runs:
            job.scheduler.wait_to_say(f"pid {server.pid}")
        wait_until(lambda s=server: s.catches(signal.SIGTERM), "the server to start")
        drain(job, server)
    job.add_server()
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine)
    job.assemble()
    job.check_it_works()


def start_on_lab(lab, job, servers):
    job.use_scheduler(machines=2, servers=servers, host=lab.address(0), port=9000)
    job.settings["BPSR_TOKEN"] = "secret"
    job.add_scheduler(on(lab, 0))
    for _ in range(servers):
        job.add_server(on(lab, 2))
    for host in range(2):
        job.add_worker(on(lab, host), DMLC_WORKER_ID=host)
    job.assemble()


def test_a_new_server_that_disagrees_or_is_out_of_reach_leaves_the_job_alone(lab, job):
    start_on_lab(lab, job, servers=0)
    job.add_server(on(lab, 2), BYTEPS_PARTITION_BYTES=4096)
    job.servers.pop().check_failed("BYTEPS_PARTITION_BYTES is 1048576", "4096")
    block(lab, 1, 2, "refused")
    job.add_server(on(lab, 2))
    job.servers.pop().check_failed("rank 1 .* can't reach server", "DMLC_NODE_HOST")
    job.check_it_works()


def test_a_server_that_persists_out_of_reach_costs_nothing_and_is_tried_ever_less(lab, job):
    start_on_lab(lab, job, servers=0)
    block(lab, 1, 2, "refused")
    server = job.add_server(on(lab, 2), BPSR_PERSIST=1)

    def refusals():
        return re.findall(r"^(\S+)Z .*without a new server", job.scheduler.said(), re.MULTILINE)

    for count in (1, 2, 3):
        wait_until(lambda count=count: len(refusals()) >= count, "the server to be tried")
        job.check(job.make.push_pull(70_001))
    times = [datetime.datetime.strptime(text, "%H:%M:%S.%f") for text in refusals()]
    rests = [(b - a).total_seconds() % 86_400 for a, b in itertools.pairwise(times)]
    assert rests[0] > 0.9 and rests[1] > 1.9
    assert [servers_seen(worker) for worker in job.workers] == [0, 0]
    assert "goes on with " not in job.scheduler.said()
    for reply in job.shut_down():
        reply.check()
    assert server.process.poll() is None


def test_a_share_that_is_given_sets_the_load(job):
    job.use_scheduler(machines=2, servers=2)
    job.add_scheduler()
    for share in (300, 100):
        job.add_server(BPSR_SERVER_SHARE=share)
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine)
    job.assemble()
    job.check(job.make.push_pull(4 * MIB))
    job.finish()
    summed = sorted(job.total(f"server-{number}", "summed_bytes") for number in range(2))
    assert summed == pytest.approx([4 * MIB, 12 * MIB], rel=0.02)


@pytest.mark.slow
def test_a_server_on_a_slow_link_is_measured_and_given_little(lab, job):
    """Its link is so slow that no load on this machine could make a worker's look alike."""
    lab.set_rate(2, "24mbit")
    job.settings["BPSR_SERVER_SHARE"] = None
    start_on_lab(lab, job, servers=1)
    steps = 0
    while not re.search(r"server 0 .* more slowly .* its share is \d+%", job.scheduler.said()):
        steps += 1
        assert steps <= 30
        job.check(job.make.push_pull(MIB, "uint8"))
    job.check(job.make.push_pull(4 * MIB))
    job.finish()
    # With a whole share it sums half of each tensor.
    assert job.total("server-0", "summed_bytes") < steps * MIB / 2 + 4 * MIB
