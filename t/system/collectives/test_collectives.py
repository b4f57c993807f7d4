"""Every collective gives the specified bits, on both back ends and with one reactor or several."""

import time

import numpy as np
import pytest
import reference
from operations import KIB, MIB, PERIOD, Operations, by_rank


def every_type_and_rule(make, count):
    return [
        make.push_pull(count, kind, rule, in_place=number % 2)
        for kind in reference.TYPES
        for number, rule in enumerate(reference.rules_of(kind))
    ]


def test_every_type_and_rule(job, engine):
    job.start(3, servers=1, **engine)
    assert set(job.facts("io")) == {engine["BPSR_IO"]}
    assert set(job.facts("reactors")) == {engine["BPSR_CORES"]}
    job.check(*every_type_and_rule(job.make, 37))
    job.check(*every_type_and_rule(job.make, PERIOD))
    job.finish()
    assert set(job.cores("[rs][ae]*", "io")) == {engine["BPSR_IO"]}


def test_sizes_from_nothing_to_many_partitions(job, engine):
    job.start(3, servers=1, **engine)
    for kind, width in (("uint8", 1), ("float16", 2), ("float64", 8)):
        unsplit = 64 * KIB // width
        counts = [0, 1, 7, 1001, unsplit - 1, unsplit, unsplit + 1, 2 * unsplit, MIB // width]
        counts.append(5 * MIB // width + 3)
        job.check(*(job.make.push_pull(n, kind, in_place=p) for n in counts for p in (0, 1)))
    job.finish()


def test_several_mebibytes_that_never_repeat(job, engine):
    job.start(2, servers=1, **engine)
    count = MIB + 1
    values = [reference.random_values(job.make.generator, "int64", count) for _ in range(2)]
    job.check(job.make.push_pull(count, "int64", values=values))
    job.finish()


@pytest.mark.parametrize("servers", [0, 2])
def test_broadcast_from_every_root(job, engine, servers):
    job.start([0, 1, 1, 2], servers, **engine)
    for root in range(4):
        counts = [0, 1, 1001, 64 * KIB, 64 * KIB + 1, 3 * MIB + 5]
        job.check(
            *(job.make.broadcast(count, root, "uint8") for count in counts),
            *(job.make.broadcast(9001, root, kind) for kind in reference.TYPES),
        )
    job.finish()


def test_broadcast_keeps_the_roots_bits_whatever_the_receivers_hold(job):
    job.start(3, servers=1)
    negative_zero, signalling_nan, negative_nan, subnormal = 0x80000000, 0x7F800001, 0xFFC12345, 1
    bits = np.array([negative_zero, signalling_nan, negative_nan, subnormal, 0], np.uint32)
    for count in (5, 500_000):
        values = [np.full(5, np.nan, np.float32), bits.view(np.float32), np.zeros(5, np.float32)]
        job.check(job.make.broadcast(count, 1, values=values))
    job.finish()


def test_a_barrier_holds_until_the_last_rank_comes(job, engine):
    """Early ranks put the barrier first, yet a later operation with the last rank ends first."""
    job.start(3, servers=1, **engine)
    barrier, other = job.make.barrier(name="barrier"), job.make.push_pull(1, name="other")
    *early, last = job.workers
    for rank, worker in enumerate(early):
        worker.start([barrier[rank], other[rank]], queue=True)
        worker.started()
    time.sleep(0.1)
    last.start([other[2]])
    last.started()
    for worker in early:
        assert worker.results(1)[0].call.verb == "push_pull"
    last.start([barrier[2]])
    last.started()
    job.check_results()
    job.finish()


def test_a_lone_rank_gets_its_own_values_back(job, engine):
    job.start(1, servers=1, **engine)
    job.check(*every_type_and_rule(job.make, 101), job.make.push_pull(MIB))
    job.check_it_works()


@pytest.mark.parametrize(
    "machines",
    [[0, 0, 0], [0, 0, 1], [0, 1, 1, 1], [0, 1, 0, 2, 1, 0], [0, 1, 1, 1, 1, 1, 0]],
    ids=lambda machines: "".join(map(str, machines)),
)
def test_ranks_are_summed_within_machines_and_then_across_them(job, machines):
    job.start(machines, servers=1)
    job.check(*every_type_and_rule(job.make, 9001), job.make.push_pull(MIB, "bfloat16", "avg"))
    job.finish()


def test_the_reference_tells_one_order_of_summing_from_another():
    values = Operations(range(4)).values("float32", 1000)
    orders = ([0, 1, 2, 3], [0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1])
    assert len({reference.reduce("float32", "sum", values, m).tobytes() for m in orders}) == 4


def test_an_average_that_fits_never_overflows_on_the_way(job):
    job.start([0, 0, 0, 1, 1], servers=1)
    for kind, large in (("float16", 2.0**15), ("bfloat16", 2.0**127), ("float64", 2.0**1023)):
        values = np.array([large, -large], reference.TYPES[kind])
        job.check(job.make.push_pull(2, kind, "avg", [values] * 5, expected=values))
    job.finish()


def test_integer_averages_floor_and_large_sums_are_exact(job):
    job.start(2, servers=1)
    small = np.array([[1, -1], [2, -2], [1, -2]], np.int32)
    large = np.array([[2**53, 2**62 + 1], [1, 2**61 + 2], [2**53 + 1, 3 * 2**61 + 3]], np.int64)
    job.check(
        job.make.push_pull(2, "int32", "avg", small[:2], expected=small[2]),
        job.make.push_pull(2, "int64", "sum", large[:2], expected=large[2]),
    )
    job.finish()


@pytest.mark.parametrize("rule", ["sum", "avg"])
def test_the_bits_depend_on_neither_pieces_nor_servers(new_job, rule):
    machines, count, cuts = [0, 1, 0, 2], 200_001, [1, 1000, 33_000, 133_333]
    values = Operations(machines).values("bfloat16", count)
    pieces = list(zip(*(np.split(own, cuts) for own in values), strict=True))
    outputs = {reference.reduce("bfloat16", rule, values, machines).tobytes()}
    for servers, partition_bytes in ((1, None), (3, None), (3, 4096)):
        job = new_job()
        job.start(machines, servers, BYTEPS_PARTITION_BYTES=partition_bytes)
        operations = [job.make.push_pull(len(p[0]), "bfloat16", rule, p) for p in [values, *pieces]]
        for whole, *parts in job.run(by_rank(operations)):
            outputs |= {whole.output.tobytes(), b"".join(part.output.tobytes() for part in parts)}
        job.finish()
    assert len(outputs) == 1
