"""Compression in real jobs, bit for bit against compressors.py."""

import re

import numpy as np
import pytest
from compressors import Compressor
from facts import check_names
from gradients import THRESHOLD, Gradient, reduce_scatter
from operations import Call, by_rank

METHODS = ["fp16", "bf16,ef=1", "int8", "onebit", "topk:0.02", "randomk:0.1,seed=3", "dithering:4"]
PLACEMENTS = [
    {"servers": 0, "BPSR_IO": "libevent", "BPSR_KERNELS": "scalar"},
    {"servers": 1, "BPSR_CORES": 3, "BYTEPS_PARTITION_BYTES": "16K"},
    {"servers": 3, "BPSR_CORES": 1, "BPSR_SHM": 0},
]


def training(job):
    """Every tensor in every step. The second step overflows on one rank."""
    kinds = ["float32", "float16", "float32", "float64", "float32", "bfloat16", "float32"]
    tensors = [
        Gradient(job, text, text, 40_001 + 6000 * i, kinds[i], ["sum", "avg"][i % 2], momentum=0.9)
        for i, text in enumerate(METHODS)
    ]
    tensors.append(Gradient(job, "no momentum", "onebit", 300_001, in_place=1))
    tensors.append(Gradient(job, "small", "onebit", 3001, momentum=0.5))
    tensors.append(Gradient(job, "only momentum", "none", 20_001, momentum=0.5, in_place=1))
    operations = []
    for step, (rate, scale) in enumerate([(0.1, 4), (0.3, 8), (0.05, 2), (0.04, 2)]):
        for tensor in tensors:
            values = tensor.values()
            if step == 1:
                values[-1][2000] = np.inf
            operations.append(tensor.step(rate, scale, values))
            assert np.isfinite(operations[-1][0].expected).all() == (step != 1)
    return operations


def common_result(job, operation):
    """Runs one whose bits can't be foretold, and asserts that all ranks get the same."""
    replies = [reply for (reply,) in job.run(by_rank([operation]))]
    assert {(reply.status, reply.error) for reply in replies} == {("OK", "")}
    assert len({reply.output.tobytes() for reply in replies}) == 1
    return replies[0].output


@pytest.mark.parametrize("machines", [[0, 1, 2], [0, 0, 0, 1, 2, 2]], ids=str)
def test_steps_have_the_same_bits_wherever_they_are_summed(new_job, machines):
    operations = None
    for placement in PLACEMENTS:
        job = new_job()
        job.start(machines, **placement)
        operations = operations or training(job)
        job.check(*operations)
        job.finish()


@pytest.mark.parametrize("machines", [[0, 0], [0]], ids=str)
def test_one_machine_compresses_too(job, machines):
    job.start(machines)
    job.check(*training(job), reduce_scatter(job, "int8,ef=0", 50_001))
    job.finish()


@pytest.mark.parametrize("machines", [[0, 1, 2], [0, 0, 0, 1, 2, 2]], ids=str)
def test_a_reduce_scatter_takes_the_compressors_that_keep_no_state(new_job, machines):
    methods = ["bf16", "fp16", "int8", "dithering:4", "onebit,ef=0", "topk:0.02,ef=0"]
    kinds = ["float32", "float64", "float32", "float32", "bfloat16", "float32"]
    operations = None
    for placement in PLACEMENTS:
        job = new_job()
        job.start(machines, **placement)
        operations = operations or [
            reduce_scatter(job, text, 40_001 + 70_003 * i, kinds[i], ["avg", "sum"][i % 2])
            for i, text in enumerate(methods)
        ]
        job.check(*operations)
        job.finish()


@pytest.mark.parametrize("variable", ["int8", "onebit"])
def test_the_variable_compresses_a_reduce_scatter_only_if_it_keeps_no_state(job, variable):
    job.start(2, BPSR_COMPRESSION=variable)
    calls = reduce_scatter(job, "int8" if variable == "int8" else "float32", 50_000, gradient=1)
    for call in calls:
        call.fields = {key: value for key, value in call.fields.items() if key != "compression"}
    job.check(calls)
    for (reply,) in job.run(by_rank([[call.but(compression="onebit") for call in calls]])):
        reply.check_failed("ARGUMENT", "error feedback", "ef=0")
    job.finish()


def test_feedback_delivers_all_of_each_step_at_its_own_rate_and_scale(job):
    """With no model of the compressor: in the end, the weights move as they would without it."""
    job.start(2, servers=1)
    count, paces = 20_000, [(0.1, 1), (0.5, 1024), (0.02, 64)]
    wanted, moved = np.zeros(count), np.zeros(count)
    for step, (rate, scale) in enumerate(paces + [(0.2, 4)] * 8):
        values = [own * scale * (step < len(paces)) for own in job.make.values("float32", count)]
        options = {"compression": "topk:0.25", "learning_rate": rate, "loss_scale": scale}
        result = common_result(job, job.make.push_pull(count, values=values, name="w", **options))
        assert np.count_nonzero(result) <= count / 4
        wanted += rate / scale * sum(values)
        moved += rate / scale * result
    np.testing.assert_allclose(moved, wanted, rtol=0, atol=1e-5)
    job.finish()


@pytest.mark.parametrize(("machines", "methods"), [([0, 1, 2], METHODS), ([0, 0, 1], ["int8"])])
def test_a_rank_that_has_joined_counts_as_zeros_and_keeps_its_state(job, machines, methods):
    job.start(machines, servers=1)
    tensors, join = [Gradient(job, text, text, 20_001) for text in methods], Call("join", {})
    job.check(*(tensor.step(0.1) for tensor in tensors))
    calls = by_rank(tensor.step(0.2, joined=1) for tensor in tensors)
    job.submit([[join] if rank == 1 else [*own, join] for rank, own in enumerate(calls)])
    job.check_results()
    for tensor in tensors:
        tensor.calls = 0
    job.check(*(tensor.step(0.3) for tensor in tensors))
    job.finish()


@pytest.mark.parametrize("machines", [[0, 1], [0, 1, 2, 3, 3]], ids=str)
def test_a_machine_sends_and_receives_only_its_records(job, machines):
    job.start(machines, servers=1, BPSR_EMBED_SERVER=0)
    tensors = [Gradient(job, text, text, 70_000) for text in METHODS]
    for replies in job.run(by_rank(tensor.step() for tensor in tensors)):
        assert {reply.status for reply in replies} == {"OK"}
    job.finish()
    expected = sum(tensor.server.compressor.wire_bytes for tensor in tensors)
    for machine in set(machines):
        ranks = [rank for rank, own in enumerate(machines) if own == machine]
        for counter in ("pushed_bytes", "pulled_bytes"):
            assert sum(job.total(f"rank-{rank}", counter) for rank in ranks) == expected


def test_the_variable_touches_only_large_float_gradients(job):
    job.start(2, BPSR_COMPRESSION=" Top-K : 2% ")
    make, count = job.make, THRESHOLD // 4
    marked = Gradient(job, "marked", "topk:0.02", count, gradient=1, compression=None)
    job.check(
        marked.step(),
        marked.step(),
        Gradient(job, "chosen", "int8", count, gradient=1).step(),
        make.push_pull(count, name="unmarked"),
        make.push_pull(count - 1, name="small", gradient=1),
        make.push_pull(count - 1, name="small, though chosen", compression="onebit"),
        make.push_pull(count, name="excused", gradient=1, compression="none"),
        make.push_pull(count, "int32", name="integers", gradient=1),
        make.push_pull(count, rule="max", name="maxima", gradient=1),
        make.broadcast(count, 1, name="broadcast", gradient=1),
    )
    job.finish()


def test_a_bad_variable_stops_the_start(job):
    worker = job.add_worker(BPSR_COMPRESSION="topk")
    worker.joined().check_failed("CONFIG", 'BPSR_COMPRESSION is "topk"', "topk:0.01")


def test_bad_choices_are_refused_and_the_job_goes_on(job):
    job.start(2)
    make, count = job.make, 20_000
    for operation, complaint in [
        (make.push_pull(count, "int32", compression="int8"), "sum.*floating"),
        (make.push_pull(count, rule="max", compression="fp16"), "sum.*floating"),
        (make.broadcast(count, 0, compression="fp16"), "only for a push-pull"),
        (make.push_pull(count, compression="zip"), "the compressors are"),
        (make.push_pull(count, compression="onebit"), "kept by name"),
        (make.push_pull(count, momentum=0.9), "kept by name"),
        (make.push_pull(count, name="a", momentum=1), "momentum is 1"),
        (make.push_pull(count, name="a", learning_rate="nan"), "learning_rate is nan"),
    ]:
        for (reply,) in job.run(by_rank([operation])):
            reply.check_failed("ARGUMENT", complaint)
    values = make.values("float32", count)
    cast = Compressor("bf16", count).round_trip
    expected = cast(cast(values[0]) + cast(values[1]))
    job.check(make.push_pull(count, values=values, expected=expected, compression="bf16"))
    job.finish()


def test_ranks_that_disagree_all_fail_and_the_name_works_afterwards(job):
    job.start(3, servers=1)
    tensor = Gradient(job, "w", "topk:0.02", 50_000, momentum=0.9)
    job.check(tensor.step())
    for change, shown in [
        ({"compression": "none", "momentum": 0}, "topk"),
        ({"compression": "onebit"}, "onebit"),
        ({"compression": "topk:0.01"}, "170 in 17000"),
        ({"compression": "topk:0.02,ef=0"}, "with error feedback"),
        ({"momentum": 0.6}, r"momentum 0\.6\b"),
        ({"learning_rate": 0.25}, "learning rate 0.25"),
    ]:
        calls = tensor.step()
        calls[1] = calls[1].but(**change)
        for (reply,) in job.run(by_rank([calls])):
            reply.check_failed("MISMATCH", "rank 1", shown)
        # What a failed call leaves of the state is not defined, but all ranks must still agree.
        assert np.count_nonzero(common_result(job, tensor.step())) == 1000
    job.finish()


def test_a_new_size_type_or_compressor_starts_afresh(job):
    job.start(2, servers=1)
    tensor = Gradient(job, "bucket", "onebit", 40_000, momentum=0.9)
    operations = []
    for text, count, kind in [
        ("onebit", 40_000, "float32"),
        ("onebit", 40_001, "float32"),
        ("onebit", 40_000, "float32"),
        ("onebit", 40_000, "float16"),
        ("topk:0.1", 40_000, "float16"),
    ]:
        tensor.kind, tensor.options["compression"] = kind, text
        tensor.start_afresh(text, count)
        operations += [tensor.step(0.1), tensor.step(0.2)]
    job.check(*operations)
    job.finish()


def test_state_is_bounded(job):
    job.start(2, BPSR_FEEDBACK_MEMORY="1M")
    for count in (100_000, 100_001, 100_002):
        tensor = Gradient(job, "resized", "onebit", count, momentum=0.9)
        job.check(tensor.step(), tensor.step())
    too_much = Gradient(job, "another", "onebit", 100_000).step()
    for (reply,) in job.run(by_rank([too_much])):
        reply.check_failed("RESOURCE", r"BPSR_FEEDBACK_MEMORY\D*1 MiB")


def test_topk_of_float16_keeps_the_last_and_survives_an_overflow(job):
    job.start(2, servers=1)
    tensor = Gradient(job, "w", "topk:0.01", 100_000, "float16", "sum")
    steps = [tensor.values() for _ in range(3)]
    steps[0][0][-1] = steps[0][1][-1] = 100
    steps[1][1][5] = np.inf
    operations = [tensor.step(values=values) for values in steps]
    kept, overflowed, after = (calls[0].expected for calls in operations)
    assert kept[-1] == 200
    assert not np.isfinite(overflowed[5])
    assert np.isfinite(after).all()
    job.check(*operations)
    job.finish()


@pytest.mark.parametrize("marked", [False, True])
def test_a_variable_that_no_call_heeds_or_that_is_misspelt_gets_a_warning(job, marked):
    job.start(2, BPSR_COMPRESSION="bf16", BPSR_ENABLE_ASYNC=1, BPSR_RDMA=1, BPSR_COMPRESS="int8")
    job.check(job.make.push_pull(20_000, values=[np.ones(20_000, "float32")] * 2, gradient=marked))
    job.check(job.make.push_pull(20_000), steps=101)
    job.finish()
    said = job.workers[0].said()
    assert len(re.findall("BPSR_COMPRESSION .*no effect", said)) == (not marked)
    for misspelt, meant in [
        ("BPSR_ENABLE_ASYNC", "BYTEPS_ENABLE_ASYNC"),
        ("BPSR_COMPRESS", "BPSR_COMPRESSION"),
        ("BPSR_RDMA", "DMLC_ENABLE_RDMA"),
    ]:
        check_names(said, rf"warning: {misspelt}\b.*{meant}")
