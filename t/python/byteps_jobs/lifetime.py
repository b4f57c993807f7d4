"""Joining and leaving. These come last."""

import warnings

import bpsr
import byteps.torch as bps
import torch
from byteps.torch.cross_barrier import CrossBarrier
from support import RANK, RANKS, SIZE, agree, close, everyones, network, raises, sgd, train, weights


def exit_with_a_step_in_flight() -> None:
    """Ranks that exit straight after step must not cancel what the others are waiting for."""
    model, reference = network(), network()
    optimizer = CrossBarrier(model, sgd(model))
    if RANK == 0:
        bps.barrier()
    train(model, optimizer, [RANK], steps=1)
    if RANK == 0:
        train(reference, sgd(reference), RANKS, steps=1)
        close(weights(model), weights(reference))
    else:
        bps.barrier()


def check_init_twice_and_again_after_shutdown() -> None:
    bps.init()
    bps.shutdown()
    assert not bps.is_initialized()
    with raises(ValueError, "call init"):
        bps.rank()
    bps.shutdown()
    bps.init(process_sets=[pair := bps.ProcessSet([0, 1])])
    assert (bps.rank(), bps.size(), pair.included()) == (RANK, SIZE, RANK < 2)
    data = everyones("again", 3)
    close(bps.push_pull(data[RANK]), data.mean(0))


def check_the_job_is_shared_with_bpsr() -> None:
    bpsr.init()
    bpsr.shutdown()
    bps.barrier()


def check_training_goes_on_after_suspend_and_resume() -> None:
    model, reference = network(), network()
    optimizer, plain = CrossBarrier(model, sgd(model)), sgd(reference)
    train(model, optimizer, [RANK])
    calls = [bps.rank, bps.size, bps.local_rank, bps.local_size, bps.cross_rank, bps.cross_size]
    calls += [bps.is_homogeneous, bps.global_process_set.rank, bps.global_process_set.size]
    answers = [call() for call in calls]
    bps.suspend()
    assert [call() for call in calls] == answers and not bps.is_initialized()
    with raises(ValueError, "call init"):
        bps.barrier()
    bps.resume(1, 0, RANK)
    train(model, optimizer, [RANK])
    for _ in range(2):
        train(reference, plain, RANKS)
    agree(model, reference)


def check_a_new_job_gets_the_asynchronous_weights() -> None:
    parameter = torch.nn.Parameter(torch.zeros(1))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([parameter], lr=1), asynchronous=True)
    for jobs in (1, 2):
        bps.suspend()
        bps.resume(1, 0, RANK)
        parameter.grad = torch.tensor([-1.0 - RANK])
        optimizer.step()
        bps.barrier()
        optimizer.pull_weights()
        assert parameter == jobs * (SIZE + sum(RANKS))


def check_steps_that_were_never_pulled_are_reported() -> None:
    for puller in (0, 2, None):
        parameter = torch.nn.Parameter(torch.zeros(1))
        optimizer = bps.DistributedOptimizer(torch.optim.SGD([parameter], lr=1), asynchronous=True)
        parameter.grad = torch.ones(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
            bps.barrier()
            for _ in range(RANK):
                optimizer.step()
            bps.barrier()
            if puller == RANK:
                optimizer.pull_weights()
            bps.suspend()
        bps.resume(1, 0, RANK)
        told = sum(bps.allgather_object(sum("never pulled" in str(w.message) for w in caught)))
        assert told == (puller is None), (puller, told)
