"""Asynchronous training: the servers hold the weights, and a rank waits for no other."""

import numpy as np
import pytest
from operations import Call, by_rank
from states import Weights

COUNT = 150_001


def alone(worker, *calls):
    worker.start(list(calls))
    worker.started()
    return worker.results()


@pytest.mark.parametrize(("ranks", "servers"), [(3, 0), (2, 3), ([0, 0, 1], 1), ([0, 0], 0)])
def test_each_update_gives_rank_0s_weights_plus_all_deltas_so_far(job, io, ranks, servers):
    job.start(ranks, servers, BPSR_IO=io, BPSR_CORES=2)
    kinds = {"float32": COUNT, "float64": 20_003, "float16": 3, "bfloat16": 40_001}
    tensors = [Weights(job.make, kind, count, kind) for kind, count in kinds.items()]
    job.check(*(tensor.share() for tensor in tensors))
    for turn, rank in enumerate([1, 1, 0, -1, 1]):
        calls = [t.update(in_place=turn % 2) for t in tensors for _ in range(2)]
        for reply in alone(job.workers[rank], *calls):
            reply.check()
    job.finish()


def test_updates_from_all_ranks_at_once_lose_nothing(job):
    job.start(4, 2, BPSR_CORES=2)
    weights = Weights(job.make, "w", COUNT, whole_numbers=True)
    job.check(weights.share())
    job.submit([[weights.update(is_racing=True) for _ in range(6)] for _ in job.workers])
    job.check_results()
    alone(job.workers[2], weights.update())[0].check()
    job.finish()


def test_sharing_again_replaces_the_weights_with_any_size(job):
    job.start(2, 1)
    for count in (COUNT, 70_000, COUNT + 9):
        weights = Weights(job.make, "w", count)
        job.check(weights.share())
        alone(job.workers[1], weights.update())[0].check()
    job.finish()


def test_a_wrong_update_fails_only_itself(job):
    job.start(2, 1)
    weights, worker = Weights(job.make, "w", COUNT), job.workers[1]
    stranger = Weights(job.make, "w", COUNT - 1)
    stranger.share()
    alone(worker, stranger.update())[0].check_failed("ARGUMENT", "bpsr_share_weights first")
    job.check(weights.share())
    nameless, integers = weights.update(counts=False), weights.update(counts=False)
    replies = alone(worker, stranger.update(), nameless.but(name=""), integers.but(type="int32"))
    replies[0].check_failed("ARGUMENT", f"{COUNT - 1} float32", f"shared have {COUNT} float32")
    replies[1].check_failed("ARGUMENT", "name")
    replies[2].check_failed("ARGUMENT", "float")
    alone(worker, weights.update())[0].check()
    job.check_it_works()


def test_ranks_that_share_different_tensors_all_fail_and_keep_the_old_weights(job):
    job.start(2, 1)
    weights = Weights(job.make, "w", COUNT)
    job.check(weights.share())
    calls = [Weights(job.make, "w", COUNT + rank).share()[rank] for rank in range(2)]
    for (reply,) in job.run(by_rank([calls])):
        reply.check_failed("MISMATCH", rf"weights\D*{COUNT + 1} float32")
    alone(job.workers[0], weights.update())[0].check()
    job.check_it_works()


@pytest.mark.parametrize("how", ["variable", "option"])
def test_a_rank_gets_no_further_ahead_than_the_staleness(job, how):
    job.start(2, 1, BPSR_STALENESS=2 if how == "variable" else None)
    fast, slow = job.workers
    options = {"staleness": 2} if how == "option" else {}
    weights = Weights(job.make, "w", COUNT, whole_numbers=True)
    job.check(weights.share())
    first = [weights.update(**options) for _ in range(2)]
    awaited = weights.update(**options)
    fast.start([*first, weights.update(**options)])
    fast.started()
    for reply in fast.results(2):
        reply.check()
    # Were the third not held back, it would be in this one's result, and this not in its own.
    alone(slow, awaited)[0].check()
    fast.results()[0].check()
    job.shut_down()


def test_a_staleness_may_begin_after_some_updates(job):
    job.start(2, 1)
    weights = Weights(job.make, "w", 1000, whole_numbers=True)
    job.check(weights.share())
    for staleness in (0, 2):
        job.check(*([weights.update(is_racing=True, staleness=staleness)] * 2 for _ in range(3)))
    job.shut_down()


def test_a_rank_that_has_joined_is_not_behind(job):
    job.start([0, 0, 1], 1, BPSR_STALENESS=1)
    weights = Weights(job.make, "w", COUNT, whole_numbers=True)
    job.check(weights.share())
    for counts in ([1, 5, 3], [4, 0, 4]):
        calls = [[weights.update(is_racing=True) for _ in range(count)] for count in counts]
        job.submit([[*own, Call("join", {})] for own in calls])
        job.check_results()
    alone(job.workers[1], weights.update())[0].check()
    job.shut_down()


def test_a_rank_that_stays_behind_is_a_timeout_and_one_that_has_left_is_not(new_job):
    for leaves in (False, True):
        job = new_job()
        job.start(2, 2, BPSR_STALENESS=1)
        weights = Weights(job.make, "w", 1000)
        job.check(weights.share())
        if leaves:
            job.workers[1].shutdown()
        calls = [weights.update(timeout_ms=60_000 if leaves else 200) for _ in range(3)]
        replies = alone(job.workers[0], *calls)
        replies[0].check()
        if leaves:
            replies[2].check()
        else:
            replies[1].check_failed("TIMEOUT", r"\b1 update", "staleness")


def test_weights_count_against_a_servers_memory(job):
    job.start(2, 2, BPSR_SERVER_MEMORY="16M", BPSR_CORES=1)
    tensors = [Weights(job.make, f"w{i}", 1 << 18) for i in range(40)]
    for tensor in tensors:
        replies = [own[0] for own in job.run(by_rank([tensor.share()]))]
        if any(reply.status != "OK" for reply in replies):
            break
    failure = next(reply for reply in replies if reply.status != "OK")
    failure.check_failed("RESOURCE", "weights", "BPSR_SERVER_MEMORY")
    assert 25 < tensors.index(tensor) < 34


def test_a_rank_with_more_reactors_than_lanes_has_all_its_memory_for_weights(job):
    job.settings |= {"BPSR_SERVER_MEMORY": "8M", "WORLD_SIZE": 3}
    job.use_scheduler(machines=2, servers=0)
    job.add_scheduler()
    for rank, (machine, cores) in enumerate([(0, 4), (0, 1), (1, 1)]):
        job.add_worker(RANK=rank, DMLC_WORKER_ID=machine, BPSR_CORES=cores)
    job.assemble([0, 0, 1])
    for i in range(8):
        job.check(Weights(job.make, f"w{i}", 1 << 18).share())
    job.finish()


def test_a_least_squares_problem_converges_from_stale_weights(job):
    """Each rank's gradient is of the weights that it last got, three updates ago."""
    job.start(3, 1, BYTEPS_ENABLE_ASYNC=1)
    assert job.facts("asynchronous") == [1] * 3
    generator = np.random.default_rng(5)
    solution, data = generator.normal(size=20), generator.normal(size=(3, 200, 20))
    weights = Weights(job.make, "w", 20, "float64")
    seen = [own[0].output for own in job.run(by_rank([weights.share()]))]
    for _ in range(60):
        for rank, worker in enumerate(job.workers):
            gradient = data[rank].T @ data[rank] @ (seen[rank] - solution) / 200
            seen[rank] = alone(worker, weights.update(-0.1 * gradient))[0].output
    assert np.abs(seen[0] - solution).max() < 1e-5
    job.finish()
