"""Calls that differ, or that one rank refuses, fail on every rank, and the job goes on."""

import random
import re

import pytest
from facts import about
from operations import by_rank

N = 409_600


def differences(make, n):
    """Two operations that must not match, and how an error describes each."""
    usual = make.push_pull(n), f"a push-pull (sum) of {n} float32"
    from_0 = make.broadcast(n, 0), f"a broadcast from rank 0 of {n} float32"
    return [
        (usual, (make.push_pull(n - 2), f"of {n - 2} float32")),
        (usual, (make.push_pull(3), "of 3 float32")),
        (usual, (make.push_pull(0), "of 0 float32")),
        (usual, (make.push_pull(n, "int32"), f"of {n} int32")),
        (usual, (make.push_pull(2 * n, "float16"), f"of {2 * n} float16")),
        (usual, (make.push_pull(n, rule="avg"), "a push-pull (avg)")),
        (usual, (make.push_pull(n, layout=7), "with layout 7")),
        (usual, from_0),
        (usual, (make.barrier(), "a barrier")),
        (from_0, (make.broadcast(n, 1), "a broadcast from rank 1")),
        (from_0, (make.broadcast(n + 1, 0), f"of {n + 1} float32")),
        (from_0, (make.barrier(), "a barrier")),
    ]


def finish_behind_the_cancellations(job):
    """A call through every lane, so that no rank's goodbye overtakes another's cancellation."""
    job.check(job.make.push_pull(N))
    job.finish()


def mixed(odd_rank, odd, usual):
    return [(odd if rank == odd_rank else usual)[rank] for rank in range(len(usual))]


@pytest.mark.parametrize("count", [100, N])
def test_every_kind_of_mismatch_fails_every_rank_and_the_next_call_works(job, engine, count):
    job.start(3, servers=1, **engine)
    for number, ((usual, ours), (odd, theirs)) in enumerate(differences(job.make, count)):
        failures = [own[0] for own in job.run(by_rank([mixed(number % 3, odd, usual)]))]
        for failure in failures:
            failure.check_failed("MISMATCH", re.escape(ours), re.escape(theirs))
        assert len({failure.error for failure in failures}) == 1
        job.check(usual)
    job.finish()


def test_a_tensor_eighty_times_as_large_is_a_mismatch_too(job):
    job.start(3, servers=1)
    small = job.make.push_pull(N, name="embedding")
    large = job.make.push_pull(32_768_000, name="embedding", in_place=True)
    for (reply,) in job.run(by_rank([mixed(0, small, large)])):
        reply.check_failed("MISMATCH", '"embedding"', "409600 float32", "32768000 float32")
    job.check(small)
    job.finish()


@pytest.mark.parametrize("credit", [0, 1])
def test_mismatches_in_flight_among_good_calls_harm_none_of_them(job, engine, credit):
    job.start(3, servers=1, BYTEPS_SCHEDULING_CREDIT=credit, **engine)
    generator = random.Random(2)
    operations = []
    for number, ((usual, _), (odd, _)) in enumerate(differences(job.make, 100_000)):
        operations.append(
            [call.but(name=f"bad.{number}") for call in mixed(number % 3, odd, usual)]
        )
        operations.append([call.but(name=f"good.{number}") for call in usual])
    for _ in range(3):
        for replies in job.run([generator.sample(own, len(own)) for own in by_rank(operations)]):
            for reply in replies:
                if reply.call.fields["name"].startswith("bad"):
                    reply.check_failed("MISMATCH", reply.call.fields["name"])
                else:
                    reply.check()
    finish_behind_the_cancellations(job)


@pytest.mark.parametrize("name", ["", "weights"], ids=["unnamed", "named"])
@pytest.mark.parametrize("count", [100, N])
def test_a_refused_call_fails_its_peers_and_no_steps_are_mixed(job, io, name, count):
    job.start(3, servers=1, BPSR_IO=io)
    steps = [job.make.push_pull(count, name=name) for _ in range(4)]
    steps[1][2] = steps[1][2].but(null=True)
    for rank, replies in enumerate(job.run(by_rank(steps))):
        refused = replies.pop(1)
        if rank == 2:
            refused.check_failed("ARGUMENT", "buffer.*NULL")
        else:
            refused.check_failed("MISMATCH", about("rank 2", "refused"), "buffer.*NULL")
        for reply in replies:
            reply.check()
    finish_behind_the_cancellations(job)


def test_a_call_that_every_rank_refuses_leaves_them_in_step(job):
    job.start(2, servers=1)
    bad_rule = [call.but(rule="band") for call in job.make.push_pull(N)]
    bad_root = [call.but(root=2) for call in job.make.broadcast(N, 0)]
    for rule, root, good in job.run(by_rank([bad_rule, bad_root, job.make.push_pull(N)])):
        rule.check_failed("ARGUMENT", "band", "integer")
        root.check_failed("ARGUMENT", r"root\D*2")
        good.check()
    job.finish()


def test_a_rank_that_quits_on_a_mismatch_does_not_hide_it_from_the_others(job, engine):
    job.start(3, embedded=True, **engine)
    calls = job.make.push_pull(N)
    calls[2] = calls[2].but(count=5)
    job.submit(by_rank([calls]))
    job.workers[2].results()[0].check_failed("MISMATCH")
    job.workers[2].shutdown()
    for worker in job.workers[:2]:
        worker.results()[0].check_failed("MISMATCH", "rank 2")
    job.shut_down(job.workers[:2])
    job.workers[2].reply("shutdown").check()
    assert job.workers[2].exit_status() == 0


def test_a_rank_that_quits_on_a_refusal_is_named_to_ranks_that_come_later(job, engine):
    job.start(3, servers=3, **engine)
    calls = job.make.push_pull(N)
    quitter = job.workers.pop()
    quitter.start([calls.pop().but(null=True)])
    quitter.started()
    quitter.results()[0].check_failed("ARGUMENT")
    job.shut_down([quitter])
    for (reply,) in job.run(by_rank([calls])):
        assert reply.status in ("MISMATCH", "LEFT")
        assert "rank 2" in reply.error
    job.shut_down()
