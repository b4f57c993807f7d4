"""What the checks share. Every rank can compute every rank's data, and so its own reference."""

import contextlib
import inspect
import io
import os
import pathlib
import pickle
import re
import runpy
import warnings
import zlib
from unittest import mock

import bpsr
import numpy as np
from bpsr._frameworks import basics

RANK, SIZE = bpsr.rank(), bpsr.size()
RANKS = range(SIZE)
EXAMPLES = pathlib.Path(__file__).resolve().parents[3] / "examples"
# Enough elements to be compressed.
LARGE = 40_000
NESTEROV_ONLY = {"compressor": "none", "momentum": "nesterov"}


def values(key, *shape, dtype=np.float32):
    generator = np.random.default_rng(zlib.crc32(repr(key).encode()))
    if np.dtype(dtype).kind in "iu":
        return np.asarray(generator.integers(0, 50, shape), dtype)
    return np.asarray(generator.normal(size=shape), dtype)


def everyones(key, *shape, dtype=np.float32):
    return np.stack([values((key, rank), *shape, dtype=dtype) for rank in RANKS])


def batch(step, ranks):
    """Those ranks' inputs and targets, taken as one."""
    inputs = np.concatenate([values(("input", step, rank), 5, 6) for rank in ranks])
    return inputs, np.concatenate([values(("target", step, rank), 5, 3) for rank in ranks])


def first_weights(owner=0):
    shapes = [(6, 8), (8,), (8, 3), (3,)]
    return [values(("weights", owner, shape), *shape) / 2 for shape in shapes]


def close(actual, expected, tolerance=1e-5):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    wide = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance, equal_nan=False)


def same(actual, expected):
    assert np.asarray(actual).dtype == np.asarray(expected).dtype
    close(actual, expected, 0)


def flat(arrays):
    return np.concatenate([np.asarray(array).ravel() for array in arrays])


def agree(arrays, reference, tolerance=1e-5):
    """All ranks have the same bits, and those are near the reference."""
    for other in bpsr.allgather_object(flat(arrays)):
        same(flat(arrays), other)
    close(flat(arrays), flat(reference), tolerance)


@contextlib.contextmanager
def raises(kind, pattern=""):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


@contextlib.contextmanager
def gradient_calls():
    """The options of the calls that are marked as gradients."""
    calls, submit = [], bpsr.Group.submit

    def record(*arguments, **options):
        if options.get("gradient"):
            calls.append(options)
        return submit(*arguments, **options)

    with mock.patch.object(bpsr.Group, "submit", record):
        yield calls


def is_top_hundredth(step):
    """Whether a step has moved about as few weights as topk:0.01 lets through."""
    return 0.003 < np.count_nonzero(step) / np.size(step) < 0.03


@contextlib.contextmanager
def another_job(**variables):
    basics.shutdown()
    try:
        with mock.patch.dict(os.environ, variables):
            basics.init()
            yield
    finally:
        basics.shutdown()
        basics.init()


def train_apart(step, read, pull, assign):
    """step(gradient) is SGD at a rate of 1 on 7 weights, which start as this rank's "apart" values.

    Rank 0 makes more steps than the others, which no synchronous job could. Then rank 1 changes
    its weights between two steps.
    """
    counts = [5 if rank == 0 else 2 for rank in RANKS]
    for number in range(counts[RANK]):
        step(values(("apart", RANK, number), 7))
    read()
    bpsr.join()
    pull()
    steps = [values(("apart", rank, n), 7) for rank in RANKS for n in range(counts[rank])]
    close(read(), everyones("apart", 7)[0] - sum(steps))
    bpsr.barrier()
    if RANK == 1:
        assign(np.full(7, 100, np.float32))
        step(np.ones(7, np.float32))
    bpsr.barrier()
    pull()
    close(read(), np.full(7, 99))


def reports_unpulled_steps(make_step):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with another_job(BYTEPS_ENABLE_ASYNC="1"):
            step = make_step()
            step()
            bpsr.barrier()
            if RANK == 1:
                step()
    assert any(bpsr.allgather_object(any("never pulled" in str(each.message) for each in caught)))


def classes_have_public_names(*modules):
    for module in modules:
        for each in filter(inspect.isclass, map(vars(module).get, module.__all__)):
            assert (
                each.__module__.startswith("byteps.") and pickle.loads(pickle.dumps(each)) is each
            )


def example_learns(name):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    losses = [float(each) for each in re.findall(r"loss:? ([\d.]+)", output.getvalue())]
    assert losses[-1] < losses[0] / 2 if RANK == 0 else not losses, losses
