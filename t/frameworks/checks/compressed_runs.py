"""What must hold of compression's state in every binding.

make(params, **options) gives a run on LARGE weights that start as zeros, with step(gradient),
weights(), save(path) and load(path). With params of None, it is one plain process.
"""

import gc

import bpsr
import numpy as np
import support
from support import LARGE, RANK, agree, everyones, same

NESTEROV = {"compressor": "onebit", "scaling": True, "momentum": "nesterov"}
COMPRESSORS = ("topk:0.01", "randomk:0.1", "dithering:4", NESTEROV)
OVERFLOWING = 2


def random(step):
    return everyones(("random", step), LARGE)


def exact(step):
    """So few elements that topk:0.01 sends them all."""
    return random(step) * (np.arange(LARGE) % 500 == step)


def trained(run, steps, gradients=random):
    for step in steps:
        run.step(gradients(step)[RANK])
    return run.weights()


def resumes_bit_for_bit(make, compressors=COMPRESSORS):
    """In a new run, and as a rollback, to a checkpoint with state and to one without."""
    for params in compressors:
        run, resumed = make(params), make(params)
        run.save(f"start-{RANK}")
        trained(run, range(2))
        run.save(f"middle-{RANK}")
        uninterrupted = trained(run, range(2, 4))
        for each in (resumed, run):
            each.load(f"middle-{RANK}")
            same(trained(each, range(2, 4)), uninterrupted)
        run.load(f"start-{RANK}")
        if "topk" in params or params is NESTEROV:  # The others' draws start afresh too.
            same(trained(run, range(4)), uninterrupted)


def rank_0_alone_saves_and_loads(make, broadcast=lambda run: None):
    """The others then take its momentum, and drop the residuals of their later steps."""
    run, plain = make("topk:0.01"), make(None)
    trained(run, range(2), exact)
    if RANK == 0:
        run.save("alone")
    trained(run, range(2, 4))
    for each in (run, make("topk:0.01")):
        if RANK == 0:
            each.load("alone")
        broadcast(each)
        trained(each, range(2, 4), exact)
        if each is run:
            for step in range(4):
                plain.step(exact(step).mean(0))
        agree([each.weights()], [plain.weights()])


def with_overflow(gradients):
    """In one element of one rank's, so that most of that step's records are finite."""

    def overflowing(step):
        result = gradients(step)
        result[1, 0] = np.inf if step == OVERFLOWING else result[1, 0]
        return result

    return overflowing


def follows_the_loss_scale(make, **scaling):
    """Scales are powers of two, so only the skipped step may show."""
    for params in ("topk:0.01", NESTEROV):
        unscaled = trained(make(params), [step for step in range(7) if step != OVERFLOWING])
        same(trained(make(params, **scaling), range(7), with_overflow(random)), unscaled)


def matches_one_process(make, **options):
    plain, gradients = make(None, **options), with_overflow(exact)
    for step in range(7):
        plain.step(gradients(step).mean(0))
    assert np.count_nonzero(plain.weights()) == 6 * LARGE // 500
    agree([trained(make("topk:0.01", **options), range(7), gradients)], [plain.weights()])


def dies_with_its_owner(make):
    with support.another_job(BPSR_FEEDBACK_MEMORY=str(6 * LARGE)):
        for _ in range(2):
            trained(make("topk:0.01"), range(1))
            gc.collect()
            bpsr.barrier()
