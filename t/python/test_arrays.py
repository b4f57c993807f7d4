"""The operations on arrays and objects. One job of three ranks runs every check in turn."""

import array
import ctypes
import functools
import gc
import json
import pathlib
import sys
import threading
import traceback
import tracemalloc
import weakref

import bpsr
import ml_dtypes
import numpy as np
import pytest
from bpsr import Rule, Status
from bpsr._group import transient_names
from numpy.testing import assert_allclose, assert_array_equal
from processes import run

SIZE = 3
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def everyones(shape, dtype=np.float32, seed=0):
    """Each rank's array. Whole numbers, whose sums are exact in any order and in every type."""
    random = np.random.default_rng(seed)
    shapes = shape if isinstance(shape, list) else [shape] * SIZE
    return [np.asarray(random.integers(1, 40, each)).astype(dtype) for each in shapes]


def same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


def unaligned(x):
    copy = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "row-major": np.copy,
    "column-major": np.asfortranarray,
    "permuted": lambda x: x.transpose(1, 2, 0).copy().transpose(2, 0, 1),
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
}


class Exported:
    """Has nothing but DLPack, in its form without versions."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.device, 0


class Mutable(Exported):
    def __setitem__(self, key, value):
        self.array[key] = value


class Frozen(Mutable):
    """As JAX's arrays, which have a __setitem__ that raises."""

    def __array__(self):
        return np.broadcast_to(self.array, self.array.shape)


@check
def the_job(rank):
    assert (bpsr.size(), bpsr.local_size(), bpsr.is_initialized()) == (SIZE, 1, True)
    assert bpsr.local_rank() == 0
    before = bpsr.info()
    bpsr.init()
    bpsr.push_pull(np.ones(5))
    assert bpsr.info().operation_bytes == before.operation_bytes + 40


@check
def means_and_sums(rank):
    xs = np.random.default_rng(1).standard_normal((SIZE, 1_500_001), np.float32)
    x = xs[rank].copy()
    assert_allclose(bpsr.push_pull(x), xs.mean(0), atol=1e-6)
    same(x, xs[rank])
    assert bpsr.push_pull(x, False, "large", 3, x) is x
    assert_allclose(x, xs.sum(0), atol=2e-6)
    assert bpsr.push_pull(float(rank)) == 1
    assert bpsr.push_pull([rank // 2, -(rank // 2)]).tolist() == [0, -1]


@check
def types_and_rules(rank):
    floats = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.complex128)
    integers = [f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)]
    for seed, dtype in enumerate([*floats, *integers]):
        xs = everyones((7, 3), dtype, seed)
        if np.iscomplexobj(xs[0]):
            xs = [x + 1j * x[::-1] for x in xs]
        with pytest.raises(bpsr.Error, match="write rule="):
            bpsr.push_pull(xs[rank], bpsr.Rule.SUM)
        same(bpsr.push_pull(xs[rank], average=False), xs[0] + xs[1] + xs[2])
    functions = (np.minimum, np.maximum, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    xs = everyones(50, np.int32)
    for rule, function in zip(list(Rule)[2:], functions, strict=True):
        same(bpsr.push_pull(xs[rank], rule=rule), function.reduce(xs, dtype=np.int32))
    flags = [x > 30 for x in xs]
    same(bpsr.push_pull(flags[rank], rule=Rule.MAX), np.any(flags, 0))
    for dtype in ("U3", "M8[s]", np.longdouble, [("a", "u1"), ("b", "f8")]):
        xs = everyones(4, dtype)
        same(bpsr.broadcast(xs[rank], 1), xs[1])
        same(bpsr.all_gather(xs[rank]), np.concatenate(xs))


@check
def odd_shapes(rank):
    for shape in ((), (0,), (1, 0, 2)):
        xs = everyones(shape)
        same(bpsr.push_pull(xs[rank], average=False), np.asarray(sum(xs)))
        same(bpsr.broadcast(xs[rank], 2), xs[2])
        rows = [np.atleast_1d(x) for x in xs]
        same(bpsr.all_gather(xs[rank]), np.concatenate(rows))
        total = bpsr.reduce_scatter(xs[rank], average=False)
        same(total, np.array_split(sum(rows), SIZE)[rank])
        blocks = [np.array_split(x, SIZE)[rank] for x in rows]
        same(bpsr.all_to_all(xs[rank]), np.concatenate(blocks))


@check
def every_pair_of_layouts(rank):
    xs = everyones((3, 4, 5))
    for lay_in in LAYOUTS.values():
        x = lay_in(xs[rank])
        x.flags.writeable = False
        same(bpsr.push_pull(x, average=False), sum(xs))
        for lay_out in LAYOUTS.values():
            out = lay_out(np.zeros_like(xs[0]))
            assert bpsr.push_pull(x, average=False, out=out) is out
            assert_array_equal(out, sum(xs))
            assert_array_equal(bpsr.broadcast(x, 1, out=out), xs[1])
            assert_array_equal(bpsr.all_to_all(x, out=out), [each[rank] for each in xs])
        x = lay_in(xs[rank])
        bpsr.push_pull(x, average=False, out=x)
        assert_array_equal(x, sum(xs))


@check
def layouts_that_differ_by_rank(rank):
    xs = everyones((3, 4, 5))
    x = LAYOUTS[("row-major", "strided", "swapped")[rank]](xs[rank])
    same(bpsr.push_pull(x, average=False), sum(xs))
    x = LAYOUTS[("row-major", "column-major", "permuted")[rank]](xs[rank])
    same(bpsr.all_gather(x), np.concatenate(xs))
    with pytest.raises(bpsr.Error, match="layout") as caught:
        bpsr.push_pull(x)
    assert caught.value.status == Status.MISMATCH


@check
def dense_layouts_are_not_copied(rank):
    for layout in ("row-major", "column-major", "permuted"):
        x = LAYOUTS[layout](np.ones((64, 64, 64), np.float32))
        tracemalloc.start()
        bpsr.push_pull(x, out=x)
        bpsr.broadcast(x, out=x)
        bpsr.reduce(x, out=x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 4


@check
def overlapping_buffers(rank):
    xs = everyones(9)
    x = xs[rank].copy()
    same(bpsr.push_pull(x[1:], average=False, out=x[:-1]), sum(xs)[1:])
    x = xs[rank].copy()
    same(bpsr.all_gather(x[:3], out=x), np.concatenate([each[:3] for each in xs]))
    x = xs[rank].copy()
    same(bpsr.all_to_all(x, out=x), np.concatenate([np.split(each, 3)[rank] for each in xs]))


@check
def buffers_and_dlpack(rank):
    xs = everyones(6, np.float64)
    for x in (array.array("d", xs[rank]), (ctypes.c_double * 6)(*xs[rank])):
        assert bpsr.push_pull(x, average=False, out=x) is x
        assert list(x) == list(sum(xs))
    assert bpsr.all_gather(bytes([rank]) * rank).tobytes() == b"\1\2\2"
    x = xs[rank].copy().reshape(2, 3).T
    bpsr.push_pull(Exported(x), average=False, out=Mutable(x))
    same(x, sum(xs).reshape(2, 3).T)


@check
def immutable_outputs(rank):
    x = np.ones(3, np.float32)
    calls = [bpsr.push_pull, bpsr.broadcast, bpsr.all_to_all, bpsr.all_gather, bpsr.scatter]
    calls += [bpsr.reduce_scatter, lambda x, out: bpsr.share_weights(x, "frozen", out=out)]
    calls += [lambda x, out: bpsr.update_weights(x, "frozen", out=out)]
    calls += [lambda _, out: bpsr.receive(out, (rank + 1) % SIZE, 77 + rank)]
    kept = np.zeros(3, np.float32)
    for out in (Exported(kept), Frozen(kept), memoryview(kept).toreadonly()):
        for call in calls:
            with pytest.raises(bpsr.Error, match="read-only"):
                call(x, out=out)
        assert bpsr.push_pull(out).tolist() == [0, 0, 0]
    assert not kept.any()


def after_rank_0_has_started(rank, start):
    """So that rank 0 makes all its calls while none can finish."""
    if rank:
        bpsr.receive(bytearray(1), 0, name="go")
    started = start()
    for peer in () if rank else range(1, SIZE):
        bpsr.send(b"x", peer, name="go")
    return started


@check
def calls_that_share_memory_run_in_order(rank):
    views = [
        lambda m, i: m[i],
        lambda m, i: m[:, i],
        lambda m, i: m[i, ::-1],
        lambda m, i: m.reshape(-1)[5 * i : 5 * i + 6],
        lambda m, i: m[i].view(m.dtype.newbyteorder()),
    ]
    # Each with what it gives rank r, from all the ranks' inputs.
    calls = [
        (lambda x, o, n: bpsr.push_pull_async(x, False, n, out=o), lambda xs, r: sum(xs)),
        (lambda x, o, n: bpsr.broadcast_async(x, 0, out=o, name=n), lambda xs, r: xs[0]),
        (
            lambda x, o, n: bpsr.all_gather_async(x[:2], out=o, name=n),
            lambda xs, r: np.concatenate([x[:2] for x in xs]),
        ),
        (
            lambda x, o, n: bpsr.all_to_all_async(x, receive_sizes=[2] * SIZE, out=o, name=n),
            lambda xs, r: np.concatenate([x[2 * r : 2 * r + 2] for x in xs]),
        ),
    ]
    for seed in range(20):
        random, expected = np.random.default_rng(seed), everyones((6, 6), np.int64, seed)
        matrix, steps = expected[rank].copy(), []
        for _ in range(12):
            (call, result), name = calls[random.integers(4)], (None, "a", "b")[random.integers(3)]
            source, target = ((views[random.integers(5)], random.integers(6)) for _ in "io")
            source = target if random.random() < 0.3 else source
            steps.append((call, source[0](matrix, source[1]), target[0](matrix, target[1]), name))
            xs = [source[0](each, source[1]).astype(np.int64) for each in expected]
            for number, each in enumerate(expected):
                target[0](each, target[1])[...] = result(xs, number)
        start = functools.partial(list, (call(*arguments) for call, *arguments in steps))
        for handle in after_rank_0_has_started(rank, start):
            handle.wait()
        same(matrix, expected[rank])


@check
def interleaved_views_do_not_wait_for_each_other(rank):
    matrix = np.full((4, 2), rank)
    receiving = bpsr.receive_async(matrix[:, 0], (rank - 1) % SIZE)
    bpsr.send(matrix[:, 1], (rank + 1) % SIZE)
    receiving.wait()
    assert matrix.tolist() == [[(rank - 1) % SIZE, rank]] * 4


@check
def a_call_fails_with_the_one_that_was_to_write_its_input(rank):
    x = np.ones(20)

    def start():
        first = x[: 8 + 2 * (rank == 1) : 2]
        handles = [bpsr.push_pull_async(first, out=first)]
        handles += [bpsr.push_pull_async(x, out=x) for _ in range(1200)]
        with pytest.raises(bpsr.Error, match="list holds" if rank == 0 else "not an array"):
            bpsr.push_pull_async([x] if rank == 0 else object())
        return handles, bpsr.push_pull_async(3.0)

    handles, unrelated = after_rank_0_has_started(rank, start)
    assert {handle.exception().status for handle in handles} == {Status.MISMATCH}
    assert rank or "earlier one" in str(handles[-1].exception())
    assert unrelated.wait() == 3


@check
def torch_tensors_through_dlpack(rank):
    import torch

    xs = everyones((4, 5), ml_dtypes.bfloat16)
    x = torch.tensor(xs[rank].astype(np.float32)).bfloat16().T
    same(bpsr.push_pull(x[1:], average=False), (xs[0] + xs[1] + xs[2]).T[1:])
    same(bpsr.all_gather(x[0, 0]), np.array([each[0, 0] for each in xs]))
    assert bpsr.push_pull(x, average=False, out=x) is x
    assert_array_equal(x.float().T, (xs[0] + xs[1] + xs[2]).astype(np.float32))
    assert bpsr.push_pull(torch.empty(0, 2)).shape == (0, 2)
    with pytest.raises(bpsr.Error, match="detach"):
        bpsr.push_pull(torch.ones(2, requires_grad=True))
    with pytest.raises(bpsr.Error, match="resolve_neg"):
        bpsr.push_pull(torch.tensor([1j]).conj().imag)


@check
def rooted_and_uneven(rank):
    xs, sizes = everyones((7, 2)), [5, 0, 2]
    own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    same(bpsr.reduce_scatter(xs[rank], rule=Rule.MAX, sizes=sizes), np.max(xs, 0)[own])
    assert_allclose(bpsr.reduce_scatter(xs[rank]), np.array_split(sum(xs) / 3, 3)[rank], 1e-6)
    blocks = everyones([(size, 2) for size in sizes], seed=1)
    for root in range(SIZE):
        results = [bpsr.reduce(xs[rank], root, average=False), bpsr.gather(blocks[rank], root)]
        if rank == root:
            same(results[0], sum(xs))
            same(results[1], np.concatenate(blocks))
        else:
            assert results == [None, None]
        out = np.empty_like(blocks[rank], order="F")
        bpsr.scatter(xs[root] if rank == root else None, out, root, sizes=sizes)
        same(out, xs[root][own])
    table = np.array([[1, 0, 4], [2, 3, 0], [0, 5, 1]])
    xs = everyones([(row.sum(), 2) for row in table], seed=2)
    cuts = [np.split(x, np.cumsum(row[:-1])) for x, row in zip(xs, table, strict=True)]
    for known in (None, table[:, rank]):
        result = bpsr.all_to_all(xs[rank], send_sizes=table[rank], receive_sizes=known)
        same(result, np.concatenate([cut[rank] for cut in cuts]))
    with pytest.raises(bpsr.Error, match="first dimension"):
        bpsr.all_gather(np.ones((2, 3) if rank else (3, 2)))


@check
def many_in_flight(rank):
    inputs = [everyones([i, 2 * i, 7], seed=i) for i in range(40)]
    for _ in range(3):
        started = [
            (bpsr.all_gather_async(xs[rank], priority=i % 5), bpsr.push_pull_async(xs[2], False))
            for i, xs in enumerate(inputs)
        ]
        for xs, (gathered, summed) in zip(inputs, started, strict=True):
            same(gathered.wait(), np.concatenate(xs))
            same(summed.wait(), 3 * xs[2])
    order = np.random.default_rng(rank).permutation(len(inputs))
    named = {i: bpsr.all_gather_async(inputs[i][rank], name=f"n{i}") for i in order}
    for i, handle in named.items():
        same(handle.wait(), np.concatenate(inputs[i]))


@check
def inputs_are_kept_and_then_released(rank):
    x, released = everyones(1000)[rank], threading.Event()
    weakref.finalize(x, released.set)
    handle = bpsr.push_pull_async(Exported(x), average=False)
    del x
    gc.collect()
    same(handle.wait(), sum(everyones(1000)))
    assert released.wait(30)


@check
def messages(rank):
    xs = everyones((3, 4, 5))
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    sent = [bpsr.send_async(xs[rank].T * tag, after, tag) for tag in (1, -2)]
    for tag in (-2, 1):
        out = np.zeros_like(xs[0]).T
        assert bpsr.receive(out, before, tag) == before
        same(out, xs[before].T * tag)
    assert [handle.wait() for handle in sent] == [None, None]
    if rank == 0:
        outs = np.zeros_like(xs[1:])
        sources = [bpsr.receive(out, tag=9) for out in outs]
        assert sorted(sources) == [1, 2]
        same(outs, np.array(xs)[sources])
    else:
        bpsr.send(xs[rank], 0, 9)


@check
def groups(rank):
    xs = everyones([2, 3, 4])
    for ranks in ([2, 0], [1, 2], [1]):
        if rank in ranks:
            group = bpsr.new_group(ranks)
            same(bpsr.all_gather(xs[rank], group=group), np.concatenate([xs[r] for r in ranks]))
            assert bpsr.broadcast_object(rank, 0, group=group) == ranks[0]
            assert bpsr.allgather_object(rank, group=group) == ranks
            bpsr.barrier(group=group)


@check
def objects(rank):
    for size in (10, 3_000_000, 0):
        obj = {"data": np.random.default_rng(size).bytes(size)}
        assert bpsr.broadcast_object(obj if rank == 1 else None, 1) == obj
    assert bpsr.allgather_object("x" * rank, name="words") == ["", "x", "xx"]
    obj = threading.Lock() if rank == 2 else rank
    for call in (bpsr.allgather_object, lambda obj: bpsr.broadcast_object(obj, 2)):
        with pytest.raises(bpsr.Error, match=r"rank 2\D*pickled.*lock"):
            call(obj)
    assert bpsr.broadcast_object(obj, 1) == 1


@check
def refusals_count(rank):
    x = np.ones(3, np.float32)
    shared = np.lib.stride_tricks.as_strided(x.copy(), strides=[0])
    window = np.lib.stride_tricks.sliding_window_view(x.copy(), 2, writeable=True)
    for operation, good, bad, text in [
        (bpsr.push_pull, {}, {"x": object()}, "not an array"),
        (bpsr.push_pull, {}, {"x": Exported(x, device=2)}, "host memory"),
        (bpsr.push_pull, {}, {"x": x.astype(np.uint32)}, "can't be combined by AVG"),
        (bpsr.push_pull, {"name": "a"}, {"out": np.broadcast_to(x, 3)}, "read-only"),
        (bpsr.push_pull, {}, {"out": shared}, "share their memory"),
        (bpsr.push_pull, {"x": np.ones((2, 2), "f")}, {"out": window}, "share their memory"),
        (bpsr.push_pull, {}, {"out": [0, 0, 0]}, "out is a list"),
        (bpsr.push_pull, {}, {"out": np.ones(3)}, "must be float32"),
        (bpsr.push_pull, {}, {"rule": "max"}, "bpsr.Rule"),
        (bpsr.push_pull, {}, {"rule": Rule.BOR}, "integer type"),
        (bpsr.push_pull, {}, {"name": 5}, "name is 5"),
        (bpsr.push_pull, {}, {"priority": 0.5}, "priority"),
        (bpsr.push_pull, {}, {"timeout": float("nan")}, "timeout"),
        (bpsr.broadcast, {}, {"root": 2**32}, "root"),
        (bpsr.reduce, {}, {"root": None}, "root"),
        (bpsr.gather, {}, {"root": None}, "root"),
        (bpsr.all_gather, {}, {"out": x}, r"shape \(9,\)"),
        (bpsr.all_gather, {"sizes": [3] * 3}, {"sizes": [3]}, "1 entries"),
        (bpsr.all_gather, {"sizes": [3] * 3}, {"sizes": [2] * 3}, "3 rows"),
        (bpsr.reduce_scatter, {}, {"sizes": [1, 1, 2]}, "add up"),
        (bpsr.all_to_all, {}, {"send_sizes": [4, -1, 0]}, "is -1"),
        (bpsr.scatter, {"out": x[:1].copy(), "root": 1}, {"out": x.copy()}, r"shape \(1,\)"),
    ]:
        with pytest.raises(bpsr.Error, match=text if rank == 1 else "rank 1's call was refused"):
            operation(**{"x": x, **good, **(bad if rank == 1 else {})})
        operation(**{"x": x, **good})
    with pytest.raises(bpsr.Error, match="timeout is"):
        bpsr.barrier(timeout=-1 if rank == 1 else None)
    if rank == 0:
        with pytest.raises(bpsr.Error, match="refused"):
            bpsr.send(x, 1, 5)
        bpsr.send(x * 2, 1, 5)
    elif rank == 1:
        with pytest.raises(bpsr.Error, match="read-only"):
            bpsr.receive(bytes(12), 0, 5)
        bpsr.receive(x, 0, 5)
        assert x.tolist() == [2, 2, 2]


@check
def shared_weights_in_every_layout_and_type(rank):
    cases = [(name, layout, np.float32) for name, layout in LAYOUTS.items()]
    dtypes = (np.float16, ml_dtypes.bfloat16, np.float64, np.complex64)
    for name, layout, dtype in cases + [("typed", np.copy, dtype) for dtype in dtypes]:
        starts, deltas = (everyones((30, 40, 50), dtype, seed) for seed in (1, 2))
        own = layout(starts[rank]) if rank else starts[0].copy()
        same(bpsr.share_weights(own, name), starts[0])
        assert_array_equal(own, starts[rank])
        for turn in range(SIZE):
            if turn == rank:
                x = layout(deltas[rank])
                assert bpsr.update_weights(x, name, out=x) is x
                assert_array_equal(x, sum(deltas[: rank + 1], starts[0]))
            bpsr.barrier()
        same(bpsr.update_weights(0 * deltas[0], name), sum(deltas, starts[0]))
        bpsr.barrier()


@check
def updates_wait_only_for_the_bound_on_staleness(rank):
    one = np.ones(5, np.float32)
    for name in ("free", "bound"):
        bpsr.share_weights(0 * one, name)
    if rank == 0:
        for count in range(1, 20):
            same(bpsr.update_weights(one, "free"), count * one)
        handles = [bpsr.update_weights_async(one, "bound", staleness=2) for _ in range(3)]
        same(handles[1].wait(), 2 * one)
        same(bpsr.update_weights(one, "free"), 20 * one)
        assert not handles[2].done()
    bpsr.barrier()
    if rank == 0:
        same(handles[2].wait(), 23 * one)
    else:
        bpsr.update_weights(10 * one, "bound", staleness=2)
    bpsr.barrier()
    for _ in range(2 if rank else 0):
        bpsr.update_weights(one, "bound", staleness=2)


@check
def refused_weights(rank):
    x = np.ones(3, np.float32)
    for bad, text in [({"x": x.astype(int)}, "floating-point"), ({"out": [0]}, "out is a list")]:
        with pytest.raises(bpsr.Error, match=text if rank == 1 else "rank 1's call was refused"):
            bpsr.share_weights(**{"x": x, "name": "w", **(bad if rank == 1 else {})})
    bpsr.share_weights(x, "w")
    for bad, text in [
        ({"name": "never shared"}, "share_weights first"),
        ({"name": None}, "need a name"),
        ({"delta": x[:2]}, "shared have 3"),
        ({"out": [0]}, "out is a list"),
        ({"staleness": 0}, "from 1"),
    ] * (rank == 1):
        with pytest.raises(bpsr.Error, match=text):
            bpsr.update_weights(**{"delta": x, "name": "w", **bad})
    same(bpsr.share_weights(x * (rank + 2), "w"), 2 * x)
    same(bpsr.update_weights(0 * x, "w"), 2 * x)


@check
def state_is_freed_by_a_finalizer_amid_transient_names(rank):
    x = np.ones(100_000, np.float32)
    bpsr.push_pull(x, name="collected", compression="topk:0.01")
    assert bpsr.get_compression_state("collected") is not None
    with transient_names():
        bpsr.free_compression_state("collected")
    assert bpsr.get_compression_state("collected") is None


@check
def joining(rank):
    for step in range(rank + 1):
        xs = everyones(5, seed=step)
        assert_allclose(bpsr.push_pull(xs[rank]), sum(xs[step:]) / SIZE, 1e-6)
    assert bpsr.join() == 2
    assert bpsr.allgather_object(rank) == [0, 1, 2]
    gathering = bpsr.all_gather_async([rank] * (rank + 1))
    bpsr.join()
    assert gathering.wait().tolist() == [0, 1, 1, 2, 2, 2]


@pytest.fixture(scope="module")
def outcomes(bpsr_run, torch_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outcomes")
    command = [bpsr_run, "-n", str(SIZE), "-s", "1", "--op-timeout", "60"]
    run(*command, torch_python, __file__, folder, seconds=None)
    return [json.loads((folder / str(rank)).read_text()) for rank in range(SIZE)]


@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(outcomes, name):
    failures = [outcome.get(name, "an earlier check failed") for outcome in outcomes]
    assert not any(failures), "\n".join(failures)


def main(folder):
    bpsr.init()
    outcome = {}
    for name, function in CHECKS.items():
        try:
            function(bpsr.rank())
            bpsr.barrier(name="between checks")
            outcome[name] = ""
        except (Exception, pytest.fail.Exception):
            outcome[name] = traceback.format_exc()
            break
    pathlib.Path(folder, str(bpsr.rank())).write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(sys.argv[1])
