"""A job assembles in any order, and says clearly why when it can't."""

import contextlib
import itertools
import socket
import time

import pytest
from harness import DEADLINE_SECONDS, dialed_by_a_worker, wait_until


@pytest.fixture
def base(job):
    """Two machines and a server, of which nothing has started. The scheduler logs who joins."""
    job.use_scheduler(machines=2, servers=1)
    job.settings["BPSR_LOG_LEVEL"] = "info"
    return job


def admitted(job, node):
    job.scheduler.wait_to_say(rf"pid {node.pid}\) joined")
    return node


def check_all_fail(job, status, *patterns):
    for worker in job.workers:
        worker.joined().check_failed(status, *patterns)
        assert worker.exit_status() == 0
    for daemon in job.daemons:
        daemon.check_failed(*patterns)


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["scheduler", "server", "workers"])), ids="-".join
)
def test_the_roles_may_start_in_any_order(base, order):
    for role in order:
        if role == "workers":
            started = [base.add_worker(DMLC_WORKER_ID=machine) for machine in range(2)]
        else:
            started = [base.add_scheduler() if role == "scheduler" else base.add_server()]
        for node in started:
            wait_until(lambda node=node: "anon_inode:[eventfd]" in node.descriptors(), "a reactor")
        time.sleep(0.05)
    base.assemble()
    base.check_it_works()


@pytest.mark.slow
@pytest.mark.parametrize("impatient", ["scheduler", "worker"])
def test_the_join_timeout_names_who_is_missing(job, impatient):
    job.use_scheduler(machines=3, servers=2)
    timeout = {role: {} for role in ("scheduler", "worker")} | {impatient: {"BPSR_JOIN_TIMEOUT": 2}}
    job.add_server()
    job.add_worker(DMLC_WORKER_ID=0)
    job.add_worker(DMLC_WORKER_ID=2, **timeout["worker"])
    job.add_scheduler(**timeout["scheduler"])
    missing = [r"worker 1 \(by DMLC_WORKER_ID\)", "1 of 2 servers"]
    check_all_fail(job, "TIMEOUT", "BPSR_JOIN_TIMEOUT", *missing)


def test_an_embedded_scheduler_names_the_missing_ranks(job):
    job.settings |= {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": job.reserve_port()}
    job.add_worker(RANK=0, WORLD_SIZE=3, BPSR_JOIN_TIMEOUT=1)
    check_all_fail(job, "TIMEOUT", "BPSR_JOIN_TIMEOUT", "ranks 1, 2")


def test_without_a_scheduler_the_others_say_where_they_looked(base):
    base.settings["BPSR_JOIN_TIMEOUT"] = 0.5
    base.add_server()
    base.add_worker(DMLC_WORKER_ID=0)
    address = f"127.0.0.1:{base.settings['DMLC_PS_ROOT_PORT']}"
    check_all_fail(base, "TIMEOUT", f"can't reach the scheduler at {address}", "start bpsr-sched")


def test_a_worker_that_dies_while_the_job_assembles_is_named(base):
    base.add_scheduler()
    server = admitted(base, base.add_server())
    worker = admitted(base, base.add_worker(DMLC_WORKER_ID=0))
    worker.kill()
    for daemon in (base.scheduler, server):
        daemon.check_failed(rf"a worker \(.*pid {worker.pid}\) was lost")


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as owner:
        yield owner.getsockname()[1]


def test_a_scheduler_whose_port_is_taken_says_so_in_one_line(job, taken_port):
    job.use_scheduler(machines=2, servers=0, port=taken_port)
    job.add_scheduler().check_failed(f"127.0.0.1:{taken_port}", "in use", "DMLC_PS_ROOT_PORT")
    assert len(job.scheduler.said().splitlines()) == 1


def test_a_rank_0_whose_port_is_taken_says_so(job, taken_port):
    job.add_worker(RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", BPSR_PORT=taken_port)
    check_all_fail(job, "RESOURCE", f"127.0.0.1:{taken_port}", "in use", "BPSR_PORT")


def test_a_server_whose_port_is_taken_tells_the_job(base, taken_port):
    base.add_scheduler()
    admitted(base, base.add_worker(DMLC_WORKER_ID=0))
    base.add_server(DMLC_PORT=taken_port)
    check_all_fail(base, "RESOURCE", f"127.0.0.1:{taken_port}", "in use", "DMLC_PORT")


def test_a_killed_scheduler_can_restart_on_its_port_at_once(new_job, io):
    first, second = new_job(), new_job()
    first.start(2, servers=1, BPSR_IO=io)
    first.scheduler.kill()
    second.use_scheduler(2, 0, port=first.settings["DMLC_PS_ROOT_PORT"])
    assert "listening on" in wait_until(second.add_scheduler().said, "its first line")
    for machine in range(2):
        second.add_worker(DMLC_WORKER_ID=machine)
    second.assemble()
    second.check_it_works()
    first.shut_down()


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ({"BPSR_TOKEN": "right"}, {"BPSR_TOKEN": "wrong"}, "its token differs"),
        ({"BPSR_TOKEN": "right"}, {"BPSR_TOKEN": None}, "its token differs; copy"),
        ({}, {"BPSR_TOKEN": "needless"}, "it has no token but this node has"),
        ({}, {"BPSR_JOB_ID": "another"}, 'another job.*BPSR_JOB_ID.*"another"'),
    ],
    ids=["wrong-token", "missing-token", "needless-token", "wrong-job-id"],
)
def test_nodes_of_another_job_are_refused_and_this_one_still_runs(base, ours, theirs, cause):
    base.settings |= ours
    base.add_scheduler()
    base.add_worker(DMLC_WORKER_ID=0, **theirs)
    base.workers.pop().joined().check_failed("CONFIG", cause)
    base.add_server(**theirs)
    base.servers.pop().check_failed(cause)
    base.add_server()
    for machine in range(2):
        base.add_worker(DMLC_WORKER_ID=machine)
    base.assemble()
    base.check_it_works()
    assert base.scheduler.said().count("turned a node away") == 2 * ("BPSR_JOB_ID" in theirs)
    assert base.total("scheduler-0", "connections_dropped") == 2 * ("BPSR_TOKEN" in theirs)
    assert not any("right" in node.said().split() for node in base.nodes)


def test_a_token_from_a_file_equals_the_same_from_a_variable(base):
    (base.folder / "token").write_text("a secret\n")
    base.add_scheduler(BPSR_TOKEN_FILE="token")
    base.add_server(BPSR_TOKEN="a secret")
    base.add_worker(DMLC_WORKER_ID=0, BPSR_TOKEN_FILE="token")
    base.add_worker(DMLC_WORKER_ID=1, config={"token": "a secret"})
    base.assemble()
    base.check_it_works()


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"DMLC_WORKER_ID": 1}, {}, "both claim DMLC_WORKER_ID 1"),
        ({"RANK": 1, "WORLD_SIZE": 2}, {}, "both claim rank 1"),
        ({"RANK": 0, "WORLD_SIZE": 2}, {"RANK": 1, "WORLD_SIZE": 3}, r"ranks is 2 .* but 3"),
        ({"RANK": 0, "WORLD_SIZE": 2}, {"RANK": None, "DMLC_WORKER_ID": 1}, "was given a rank"),
        (
            {"DMLC_WORKER_ID": 0, "BYTEPS_LOCAL_RANK": 0, "BYTEPS_LOCAL_SIZE": 2},
            {"BYTEPS_LOCAL_RANK": 1, "BYTEPS_LOCAL_SIZE": 3},
            "BYTEPS_LOCAL_SIZE is 2 .* but 3",
        ),
        (
            {"DMLC_WORKER_ID": 0, "BYTEPS_PARTITION_BYTES": 4096},
            {"DMLC_WORKER_ID": 1, "BYTEPS_PARTITION_BYTES": 8192},
            "BYTEPS_PARTITION_BYTES is 4096 .* but 8192",
        ),
    ],
    ids=["one-id", "one-rank", "sizes", "launchers", "local-sizes", "partition-sizes"],
)
def test_two_workers_in_conflict_are_both_named(base, first, second, cause):
    base.add_scheduler()
    admitted(base, base.add_server())
    admitted(base, base.add_worker(**first))
    base.add_worker(**first | second)
    check_all_fail(base, "CONFIG", cause, *(f"127.0.0.1, pid {w.pid}" for w in base.workers))


@pytest.mark.parametrize(("variable", "agreed"), [("DMLC_NUM_WORKER", 2), ("DMLC_NUM_SERVER", 1)])
@pytest.mark.parametrize("role", ["worker", "server"])
def test_counts_that_disagree_are_refused_with_both_values(base, role, variable, agreed):
    base.add_scheduler()
    admitted(base, base.add_worker(DMLC_WORKER_ID=0))
    odd = (base.add_worker if role == "worker" else base.add_server)(
        DMLC_WORKER_ID=1, **{variable: 5}
    )
    cause = rf"{variable} is {agreed} .*the scheduler.* but 5 .*pid {odd.pid}"
    check_all_fail(base, "CONFIG", cause)


@pytest.mark.parametrize("role", ["worker", "server"])
def test_nodes_that_disagree_on_asynchronous_training_are_refused_with_both_values(base, role):
    base.add_scheduler()
    first = base.add_worker(DMLC_WORKER_ID=0, BYTEPS_ENABLE_ASYNC=1)
    admitted(base, first)
    odd = (base.add_worker if role == "worker" else base.add_server)(
        DMLC_WORKER_ID=1, BYTEPS_ENABLE_ASYNC=0
    )
    cause = rf"BYTEPS_ENABLE_ASYNC is 1 .*pid {first.pid}.* but 0 .*pid {odd.pid}"
    check_all_fail(base, "CONFIG", cause)


def test_a_worker_that_comes_to_a_complete_job_is_turned_away(job):
    job.start(2, servers=1)
    job.add_worker(RANK=1, WORLD_SIZE=2)
    job.workers.pop().joined().check_failed("CONFIG", "already complete")
    job.check_it_works()


def test_a_job_in_which_nobody_would_sum_says_so(job):
    job.use_scheduler(machines=2, servers=0)
    job.add_scheduler()
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine, BPSR_EMBED_SERVER=0)
    check_all_fail(job, "CONFIG", "BPSR_EMBED_SERVER", "bpsr-server")


STRAYS = [b"", b"bp", b"GET / HTTP/1.1\r\n\r\n" * 4, b"\xff" + bytes(8) + b"\x7f" + bytes(54)]
STRAYS += [b"bpsr" + bytes(range(200))]


def test_stray_connections_are_dropped_and_the_job_runs_on(job, io):
    job.start(2, servers=1, BPSR_IO=io)
    for node in job.nodes:
        (address,) = node.listening()
        for junk in STRAYS:
            with socket.create_connection(address, DEADLINE_SECONDS) as stray:
                stray.sendall(junk)
                with contextlib.suppress(OSError):
                    stray.shutdown(socket.SHUT_WR)
                with contextlib.suppress(ConnectionResetError):
                    while stray.recv(4096):
                        pass
    # One that says nothing, and stays, keeps the job from neither running nor ending.
    with socket.create_connection(job.servers[0].listening()[0]):
        job.check_it_works()
    for node in job.nodes:
        assert "not a bpsr node" in node.said()
        assert "speaks ZeroMQ" in node.said()
    for node in ("scheduler-0", "server-0", "rank-0", "rank-1"):
        assert job.total(node, "connections_dropped") == len(STRAYS)


def test_a_worker_that_dials_some_other_service_says_so(job):
    with dialed_by_a_worker(job) as connection:
        connection.sendall(b"SSH-2.0-OpenSSH_9.2\r\n" * 4)
        check_all_fail(job, "CONFIG", "not a bpsr node")
