"""Matching by name and by order, priorities, and the credit that must not deadlock."""

import random

import pytest
from operations import KIB, MIB, Call, Operations, by_rank

STARVED = {"BYTEPS_PARTITION_BYTES": 4096, "BYTEPS_SCHEDULING_CREDIT": 1}


def shuffled(generator, operations):
    """Each rank's calls, in an order and with priorities of its own."""
    return [
        [call.but(priority=generator.randint(-5, 5)) for call in generator.sample(own, len(own))]
        for own in by_rank(operations)
    ]


def assorted(make, generator, count):
    operations = []
    for number in range(count):
        size, name = int(2 ** generator.uniform(0, 17.5)), f"tensor.{number}"
        if number % 20 == 0:
            operations.append(make.barrier(name=name))
        elif number % 5 == 0:
            root = generator.randrange(len(make.machines))
            operations.append(make.broadcast(size, root, name=name))
        else:
            operations.append(make.push_pull(size, name=name, in_place=number % 2))
    return operations


@pytest.mark.parametrize("settings", [{}, STARVED], ids=["measured-credit", "least-credit"])
def test_ranks_may_submit_in_any_order_with_any_priorities(job, engine, settings):
    job.start(4, servers=2, **engine, **settings)
    generator = random.Random(1)
    operations = assorted(job.make, generator, 60)
    for _ in range(3):
        job.submit(shuffled(generator, operations))
        job.check_results()
    job.finish()
    if settings:
        assert job.total("rank-*", "partitions_announced") > 0
        assert job.total("rank-*", "asked_bytes") > 0


@pytest.mark.parametrize("settings", [{}, STARVED], ids=["measured-credit", "least-credit"])
def test_windows_filled_with_different_tensors_do_not_deadlock(job, engine, settings):
    """Each rank's window is full of the tensor that the other sends last."""
    job.start(2, servers=1, **engine, **settings, BPSR_EMBED_SERVER=0)
    x, y = (job.make.push_pull(2 * MIB, name=name) for name in "xy")
    job.submit([[x[0].but(priority=1), y[0]], [y[1].but(priority=1), x[1]]])
    job.check_results()
    job.finish()
    assert job.total("rank-*", "partitions_announced") > 0
    assert job.total("rank-*", "asked_bytes") > 0


@pytest.mark.parametrize("count", [100, 100_000])
def test_tensors_of_one_size_are_matched_by_name(job, count):
    job.start(2, servers=1)
    a, b = (job.make.push_pull(count, name=name) for name in "ab")
    job.submit([[a[0], b[0]], [b[1], a[1]]])
    job.check_results()
    job.finish()


def test_long_names_that_differ_only_at_the_end_are_different(job):
    job.start(2, servers=1)
    a, b = (job.make.push_pull(100, name="n" * 2000 + end) for end in "ab")
    job.submit([[a[0], b[0]], [b[1], a[1]]])
    job.check_results()
    job.finish()


def test_unnamed_calls_match_by_order_among_named_ones(job):
    job.start(2, servers=1)
    first, second = job.make.push_pull(1000), job.make.push_pull(1000)
    named = job.make.push_pull(1000, name="named")
    job.submit(
        [[named[0], first[0], second[0]], [first[1], second[1].but(priority=9), named[1]]],
    )
    job.check_results()
    job.finish()


def test_one_name_may_have_a_new_buffer_and_size_in_each_call(job):
    job.start(2, servers=1)
    counts = [10, 300_000, 0, 16 * KIB, 16 * KIB + 1, 1, 300_000, 300_000, 10]
    for count in counts:
        job.check(job.make.push_pull(count, name="loss"))
    job.check(*(job.make.push_pull(count, name="loss") for count in counts))
    job.finish()


def order_of_completion(job, priority):
    """The servers are held until both ranks have submitted both, so that no race decides."""
    large = job.make.push_pull(64 * MIB, "uint8", name="large", in_place=True)
    small = job.make.push_pull(256 * KIB, "uint8", name="small", priority=priority)
    job.servers[0].stop()
    job.submit(by_rank([large, small]), queue=True)
    job.servers[0].resume()
    orders = set()
    for worker in job.workers:
        replies = worker.results()
        for reply in replies:
            reply.check()
        orders.add(tuple(reply.call.fields["name"] for reply in replies))
    job.finish()
    return orders


def test_an_urgent_small_tensor_overtakes_a_large_one(job, engine):
    job.start(2, servers=1, BPSR_EMBED_SERVER=0, **engine)
    assert order_of_completion(job, priority=1) == {("small", "large")}


def test_a_small_tensor_of_low_priority_waits_its_turn(job):
    job.start(2, servers=1, BPSR_EMBED_SERVER=0, BPSR_CORES=1)
    assert order_of_completion(job, priority=-1) == {("large", "small")}


def test_the_last_to_join_is_not_the_rank_whose_earlier_call_ends_last(job):
    job.start(2, servers=2)
    early, late = job.workers
    common, join = job.make.push_pull(9, name="common"), Call("join", {})
    extra = Operations([0]).push_pull(9, name="extra")[0]
    early.start([common[0], join])
    early.started()
    late.start([extra])
    late.started()
    late.results()[0].check()
    early.stop()
    late.start([common[1], join])
    late.started()
    late.results(1)[0].check()
    early.resume()
    early.results(1)[0].check()
    for worker in job.workers:
        (joined,) = worker.results()
        assert (joined.status, joined.facts["peer"]) == ("OK", 1)
    job.finish()


def test_a_rank_that_has_joined_still_makes_a_transient_call_that_was_queued(job):
    job.start(2, servers=1, BPSR_EMBED_SERVER=0, BPSR_CORES=1)
    early, late = job.workers
    wrong = job.make.push_pull(MIB, name="fresh", transient=1)
    right, join = job.make.push_pull(9, name="fresh", transient=1), Call("join", {})
    early.start([wrong[0], right[0], join])
    early.started()
    excused = Operations([0]).push_pull(9, name="extra")[0]
    late.start([excused])
    late.started()
    late.results()[0].check()
    early.stop()
    late.start([wrong[1].but(layout=1), right[1], join])
    late.started()
    late.results(1)[0].check_failed("MISMATCH")
    early.resume()
    early.results(1)[0].check_failed("MISMATCH")
    for worker in job.workers:
        total, joined = worker.results()
        total.check()
        assert joined.status == "OK"
    job.finish()


def test_a_joins_timeout_includes_the_wait_for_earlier_calls(job):
    job.start(2, servers=1)
    worker = job.workers[0]
    worker.start([job.make.push_pull(9)[0], Call("join", {"timeout_ms": 50})])
    worker.started()
    worker.results()[1].check_failed("TIMEOUT", "earlier calls")
