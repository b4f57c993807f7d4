"""Training that outlives its workers and servers, and daemons that serve job after job."""

import os
import pathlib
import signal
import sys

import bpsr
import bpsr.elastic
import numpy as np
import pytest
import torch
from bpsr.torch.elastic import TorchState
from elastic_jobs import ranks
from elastic_jobs.cluster import DEADLINE_SECONDS
from processes import wait_for_success, wait_until

EXAMPLE = pathlib.Path(__file__).resolve().parents[2] / "examples" / "torch_elastic.py"


def replay(sizes):
    """One process's weights, if each step takes the next BATCH samples for each of its ranks."""
    learner, data, left = ranks.learner(seed=0), ranks.dataset(), list(sizes)
    for epoch in range(ranks.EPOCHS):
        generator = torch.Generator().manual_seed(ranks.SHUFFLING_SEED + epoch)
        order, done = torch.randperm(ranks.SAMPLES, generator=generator).repeat(2), 0
        while done < ranks.SAMPLES:
            size = left.pop(0)
            count = size * min(ranks.BATCH, -((done - ranks.SAMPLES) // size))
            ranks.learn(*learner, data[order[done : done + count]])
            done += count
    assert not left
    return ranks.weights(learner[0])


@pytest.mark.parametrize("wrapper", ["DistributedOptimizer", "DistributedDataParallel"])
def test_training_loses_no_sample_to_deaths_and_arrivals(cluster, wrapper):
    cluster.settings["BPSR_MIN_SIZE"] = "2"
    scheduler = cluster.add_daemon("bpsr-sched", "--workers=3", "--servers=1")
    server = cluster.add_daemon("bpsr-server")
    victim, *workers = (cluster.add_machine(ranks.train, n, wrapper) for n in range(3))
    assert [worker.news() for worker in workers] == ["add a worker"] * 2
    victim.finish(128 + signal.SIGKILL)
    workers.append(cluster.add_machine(ranks.train, 7, wrapper))
    assert [worker.news() for worker in workers] == ["kill the server"] * 3
    server.kill()
    results = [worker.news() for worker in workers]
    wait_for_success([*workers, scheduler])

    assert [result["rank"] for result in results] == [0, 1, 2]
    resets = [(ranks.DEATH_STEP - 1, 2), (ranks.NEWCOMER_STEP, 3)]
    assert [result["resets"] for result in results] == [resets, resets, resets[1:]]
    for result in results:
        assert result["sizes"] == results[0]["sizes"]
        assert result["weights"].tobytes() == results[0]["weights"].tobytes()
    assert results[0]["sizes"][:11] == [3] * 2 + [2] * 8 + [3]
    np.testing.assert_allclose(results[0]["weights"], replay(results[0]["sizes"]), atol=1e-9)


def test_asynchronous_and_compressed_training_lose_no_committed_step(cluster):
    cluster.settings |= {"BYTEPS_ENABLE_ASYNC": "1", "BPSR_COMPRESSION": "topk:0.25"}
    cluster.settings["BPSR_MIN_SIZE"] = "1"
    scheduler = cluster.add_daemon("bpsr-sched", "--workers=2")
    veteran, _ = (cluster.add_machine(ranks.train_with_state_in_the_job, n) for n in range(2))
    assert veteran.news() == "add a worker"
    newcomer = cluster.add_machine(ranks.train_with_state_in_the_job, 2)
    results = [veteran.news(), newcomer.news()]
    scheduler.finish()

    steps = [(1, 2)] * 2 + [(2, 1)] * 8 + [(3, 2)] * 4
    shared, compressed, hastened = (ranks.target(0, 0).astype(float) for _ in range(3))
    kept, momentum = slice(None, None, ranks.SPARSITY), ranks.MOMENTUM
    velocity, own_velocities = 0, [0]
    for step, (_, size) in enumerate(steps):
        targets = np.array([ranks.target(rank, step) for rank in range(size)])
        shared -= ranks.RATE * targets.sum(0)
        gradient = (compressed - targets.mean(0))[kept]
        velocity = momentum * velocity + gradient
        compressed[kept] -= ranks.RATE * (gradient + momentum * velocity)
        # In the compressor each rank has its own, and a newcomer takes the veteran's.
        gradients = (hastened - targets)[:, kept]
        own_velocities = momentum * np.array(own_velocities[:size]) + gradients
        hastened[kept] -= ranks.RATE * (gradients + momentum * own_velocities).mean(0)
    for result in results:
        assert result[0] == steps
        np.testing.assert_array_equal(result[1], shared)
        for place, expected in ((2, compressed), (3, hastened)):
            np.testing.assert_allclose(result[place], expected, atol=1e-2, rtol=0)
            assert result[place].tobytes() == results[0][place].tobytes()


def test_a_state_refuses_a_list_of_models():
    model, optimizer, _ = ranks.learner(seed=0)
    for hidden in ([model], {"a": (1, optimizer)}):
        with pytest.raises(ValueError, match="parts.*name"):
            TorchState(parts=hidden)
    TorchState(parts=torch.nn.ModuleList([model]), best=model.state_dict())


def test_a_newcomer_to_a_later_part_of_the_program_is_turned_away(cluster):
    cluster.settings["BPSR_MIN_SIZE"] = "1"
    scheduler = cluster.add_daemon("bpsr-sched", "--workers=1")
    veteran = cluster.add_rank(ranks.work_in_two_parts)
    assert veteran.news() == 1
    assert "call 1 of a function" in cluster.add_rank(ranks.work_in_two_parts).news()
    while (news := veteran.news()) != 3:
        assert news == 2
    scheduler.finish()


def test_a_step_that_one_survivor_committed_counts_for_all(cluster):
    scheduler = cluster.add_daemon("bpsr-sched", "--workers=3", "--min-size=1")
    workers = [cluster.add_machine(ranks.add_up, n) for n in range(3)]
    assert [worker.news() for worker in workers] == ["summed"] * 3
    for worker in workers:
        worker.end_input()
    steps = enumerate([(0, 1, 2), (0, 1, 2), (1, 2)])
    expected = sum(ranks.addend(machine, step) for step, machines in steps for machine in machines)
    for survivor in workers[1:]:
        total, holder, behind = survivor.news()
        assert (total.tolist(), holder, behind) == (expected.tolist(), 1, 1)
    scheduler.finish()


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("int(f'x{state.secret}')", "ValueError: invalid"), ("exit(state.secret)", "it is exiting")],
    ids=["exception", "exit"],
)
def test_a_rank_whose_program_fails_only_drops_out(cluster, ending, cause):
    cluster.settings["BPSR_MIN_SIZE"] = "1"
    scheduler = cluster.add_daemon("bpsr-sched", "--workers=1")
    veteran = cluster.add_rank(ranks.outlast, 3)
    assert veteran.news() == 1
    code = f"import bpsr.elastic as e, bpsr; bpsr.init(); e.run(lambda state: {ending})(e.State())"
    assert cluster.spawn(sys.executable, "-c", code).finish(None).returncode != 0
    assert [veteran.news() for _ in range(2)] == [2, 3]
    veteran.finish()
    log = scheduler.finish().stderr
    (line,) = (line for line in log.splitlines() if f"dropped out: {cause}" in line)
    assert "2718" in line


def test_a_state_also_serves_a_job_that_is_not_elastic():
    with pytest.raises(ValueError, match="attribute.*commit"):
        bpsr.elastic.State(commit=1)
    state = bpsr.elastic.State(seen=[1])

    @bpsr.elastic.run
    def run(state, more):
        state.seen.append(more)
        state.commit()
        state.seen.append(0)
        state.extra = 1
        state.restore()
        return state.seen

    bpsr.init()
    try:
        assert run(state, more=2) == [1, 2]
        assert not hasattr(state, "extra")
        with pytest.raises(ValueError, match="give the State"):
            run({}, 2)
        with pytest.raises(bpsr.Error, match="isn't elastic"):
            bpsr.elastic.regroup(1)
        with pytest.raises(bpsr.Error, match="give 0 or more"):
            bpsr.elastic.regroup(-1)
        assert bpsr.push_pull(np.ones(1)) == 1
    finally:
        bpsr.shutdown()


def test_the_example_trains(cluster, torch_python):
    cluster.settings["BPSR_MIN_SIZE"] = "1"
    cluster.add_daemon("bpsr-sched", "--workers=2")
    workers = [cluster.spawn(torch_python, EXAMPLE, "--epochs=2") for _ in range(2)]
    printed = "".join(worker.finish(seconds=DEADLINE_SECONDS).stdout for worker in workers)
    assert float(printed.partition("epoch 1: 2 ranks, loss ")[2]) < 0.5


def test_suspend_and_resume_with_fewer_workers(cluster):
    jobs = [[0, 1, 2], [0, 2], [0, 2]]
    daemons = [
        cluster.add_daemon(program, "--persist") for program in ("bpsr-sched", "bpsr-server")
    ]
    cluster.settings |= {"DMLC_NUM_WORKER": "3", "DMLC_NUM_SERVER": "1", "BPSR_JOB_ID": "resumed"}
    workers = [cluster.add_machine(ranks.suspend_and_resume, n, jobs) for n in range(3)]
    learner, data = ranks.learner(seed=0), ranks.dataset()
    for machines in jobs:
        samples = [ranks.BATCH * machine + i for machine in machines for i in range(ranks.BATCH)]
        ranks.learn(*learner, data[samples])
        for rank, machine in enumerate(machines):
            *place, weights = workers[machine].news()
            assert place == [rank, len(machines), 1]
            np.testing.assert_allclose(weights, ranks.weights(learner[0]), atol=1e-9)
    wait_for_success(workers)
    assert [daemon.process.poll() for daemon in daemons] == [None] * 2


@pytest.mark.slow
@pytest.mark.timeout(4 * DEADLINE_SECONDS)
def test_elastic_torchrun_with_three_nodes_then_two_then_a_replacement(
    cluster, tmp_path, torch_python
):
    daemons = [
        cluster.add_daemon("bpsr-sched", "--persist", "--servers=1"),
        cluster.add_daemon("bpsr-server", "--persist"),
    ]
    port, attempts = cluster.reserve_port(), tmp_path / "attempts"
    attempts.touch()

    def start_node(name):
        patience = "keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=8"
        return cluster.add_rank(
            ranks.torchrun,
            *("--nnodes=2:3", "--max-restarts=20", "--local-addr=127.0.0.1", "--rdzv-id=test"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"),
            f"--rdzv-conf={patience},is_host={name == 'a'}",
            f"--log-dir={tmp_path / name}",
            str(pathlib.Path(ranks.__file__).with_name("attempt.py")),
            str(tmp_path),
            NODE=name,
            PYTHON_EXEC=torch_python,
            # Otherwise torchrun never gives a node that joins later its MASTER_ADDR.
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1,
            DMLC_WORKER_ID="abcd".index(name),
        )

    def await_attempt(names):
        line = f"{names} with 1 server\n"
        wait_until(lambda: attempts.read_text().endswith(line), line, DEADLINE_SECONDS)

    nodes = {name: start_node(name) for name in "abc"}
    await_attempt("a b c")
    # torchrun itself, for the end of its stand-in would reach it as SIGTERM.
    os.kill(nodes.pop("b").news(), signal.SIGKILL)
    (tmp_path / "kill b").touch()
    await_attempt("a c")
    nodes["d"] = start_node("d")
    await_attempt("a c d")
    (tmp_path / "stop").touch()
    wait_for_success(nodes.values(), DEADLINE_SECONDS)
    assert [daemon.process.poll() for daemon in daemons] == [None] * 2
