"""DistributedOptimizer in a job with BYTEPS_ENABLE_ASYNC=1, where each rank is a machine."""

import copy
import time
import warnings
from typing import Any

import bpsr
import byteps.torch as bps
import torch
from byteps.misc import imagenet18
from support import (
    RANK,
    RANKS,
    SIZE,
    against_one_process,
    agree,
    backward,
    close,
    gradient_calls,
    loss_of,
    network,
    raises,
    same,
    sgd,
    train,
    values,
    weights,
)
from torch import nn


def settle(optimizer: Any) -> None:
    """Gives every rank the final weights."""
    bps.barrier()
    optimizer.pull_weights()


def descend(parameter: nn.Parameter, optimizer: Any, gradient: torch.Tensor | float) -> None:
    optimizer.zero_grad()
    backward((parameter * gradient).sum())
    optimizer.step()


def plain(*parameters: nn.Parameter, **options: Any) -> Any:
    return bps.DistributedOptimizer(torch.optim.SGD(parameters, lr=1), **options)


def check_it_starts_from_rank_0s_weights_and_converges() -> None:
    """Each rank's inputs show only some of the truth, so none could learn it alone."""
    torch.manual_seed(RANK)
    model, truth = nn.Linear(2 * SIZE, 3, bias=False), values("truth", 3, 2 * SIZE)
    start = bps.broadcast(model.weight.detach(), 0)
    optimizer = bps.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0, momentum=0.3), model.named_parameters()
    )
    inputs = torch.eye(2 * SIZE)[2 * RANK : 2 * RANK + 2]
    with gradient_calls() as calls:
        for step in range(30 + 5 * RANK):
            optimizer.zero_grad()
            backward((model(inputs) - inputs @ truth.T).square().sum())
            optimizer.step()
            if step == 0:
                same(model.weight.detach(), start)
                bps.barrier()
                optimizer.param_groups[0]["lr"] = 0.25
    assert not calls
    settle(optimizer)
    close(model.weight.detach(), truth, 1e-4)
    agree(model, model)


def check_ranks_in_turn_are_one_process_with_an_optimizer_for_each() -> None:
    """A rank computes its step from the weights that it last saw."""
    for make in (sgd, lambda model: torch.optim.Adam(model.parameters(), lr=0.01)):
        model, copies = network(RANK), [network(0) for _ in RANKS]
        optimizer, others = bps.DistributedOptimizer(make(model)), list(map(make, copies))
        optimizer.pull_weights()
        held = weights(copies[0])
        for turn, rank in enumerate([0, 0, 3, 1, 0, 2, 3, 3]):
            bps.barrier()
            before = weights(copies[rank])
            others[rank].zero_grad()
            backward(loss_of(copies[rank], turn, [rank]))
            others[rank].step()
            held = held + weights(copies[rank]) - before
            nn.utils.vector_to_parameters(held.clone(), copies[rank].parameters())
            if rank == RANK:
                optimizer.zero_grad()
                optimizer.step(lambda m=model, t=turn: evaluate(m, t))
                close(weights(model), held)
        settle(optimizer)
        agree(model, copies[3])


def evaluate(model: nn.Module, step: int) -> None:
    backward(loss_of(model, step, [RANK]))


def check_no_step_is_lost_when_all_run_at_once() -> None:
    """Whole numbers, whose sum is the same in any order. Odd ranks' memory is transposed."""

    def whole(*key: object) -> torch.Tensor:
        return values(key, 300, 400, dtype=torch.int32).float()

    start = whole("start", RANK)
    parameter = nn.Parameter(start.T.contiguous().T if RANK % 2 else start)
    optimizer = plain(parameter)
    for step in range(5 + 3 * RANK):
        descend(parameter, optimizer, whole(RANK, step))
    settle(optimizer)
    total = sum(whole(rank, step) for rank in RANKS for step in range(5 + 3 * rank))
    same(parameter.detach(), whole("start", 0) - total)


def check_staleness_holds_a_fast_rank_back() -> None:
    counts, bound, steps = nn.Parameter(torch.zeros(SIZE)), 2, 12
    optimizer = plain(counts, staleness=bound)
    for step in range(1, steps + 1):
        if RANK == 1:
            time.sleep(0.01)
        descend(counts, optimizer, -torch.eye(SIZE)[RANK])
        assert counts[RANK] == step and step - bound <= counts.min() <= counts.max() <= step + bound
    settle(optimizer)
    assert counts.tolist() == [steps] * SIZE
    bps.barrier()
    for _ in range(3 * bound * RANK):
        descend(counts, optimizer, -torch.eye(SIZE)[RANK])
    bps.join()
    optimizer.pull_weights()
    assert counts.tolist() == [steps + 3 * bound * rank for rank in RANKS]


def check_a_checkpoint_is_kept_before_the_first_step_and_later_by_share_weights() -> None:
    model = network(RANK)
    optimizer = bps.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed, share in [(10, False), (11, True)]:
            if RANK == 0:
                model.load_state_dict(network(seed).state_dict())
            if share:
                optimizer.share_weights()
            train(model, optimizer, [RANK], steps=2)
            agree(model, network(seed), 0)
        assert not caught
        model.load_state_dict(network(12).state_dict())
        train(model, optimizer, [RANK], steps=2)
    assert ["share_weights()" in str(each.message) for each in caught] == [True]
    assert caught[0].filename == train.__code__.co_filename
    agree(model, network(11), 0)


def check_shared_frozen_unused_and_added_parameters() -> None:
    both, frozen, added = (nn.Parameter(torch.full([3], 100.0 + RANK)) for _ in range(3))
    frozen.requires_grad = False
    first, second = plain(both, frozen), plain(both)
    first.add_param_group({"params": [added]})
    for optimizer in (first, second):
        optimizer.pull_weights()
    frozen.requires_grad = True
    descend(both, first, 1)
    descend(both, second, 2)
    if RANK == 2:
        descend(frozen, first, 5)
        descend(added, first, 7)
    settle(first)
    assert [each[0] for each in (both, frozen, added)] == [100 - 3 * SIZE, 95, 93]


def check_a_process_set_has_weights_of_its_own() -> None:
    if RANK % 2:
        odd = bps.add_process_set([1, 3])
        parameter = nn.Parameter(torch.tensor([10.0 * RANK]))
        descend(parameter, optimizer := plain(parameter, process_set=odd), RANK)
        bps.barrier(odd)
        optimizer.pull_weights()
        assert parameter == 10 - 1 - 3


def check_a_synchronous_start_and_what_scripts_call_around_a_step() -> None:
    against_one_process(asynchronous=False)
    model = network()
    train(model, optimizer := bps.DistributedOptimizer(sgd(model), asynchronous=False), [RANK])
    optimizer = bps.DistributedOptimizer(optimizer, backward_passes_per_step=2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with gradient_calls() as calls:
        for step in range(1 + RANK):
            optimizer.zero_grad()
            for _ in range(2):
                evaluate(model, step)
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                optimizer.step()
            schedule.step()
    assert not calls
    settle(optimizer)
    agree(model, model)
    assert type(copy.deepcopy(optimizer)) is torch.optim.SGD


def check_ranks_that_disagree_are_told_at_once() -> None:
    for other in (None, 3):
        optimizer = plain(nn.Parameter(torch.ones(2)), staleness=2 if RANK else other)
        with raises(bpsr.Error, "2 on one rank and 3" if other else "unbounded on one rank and 2"):
            optimizer.step()
    optimizer = plain(parameter := nn.Parameter(torch.ones(2)), asynchronous=RANK > 0)
    with raises(bpsr.Error, "same asynchronous="):
        try:
            descend(parameter, optimizer, 1)
        finally:
            # Rank 0 may be waiting to hear which optimizers the others' passes have reached.
            bps.join()


def check_bad_arguments() -> None:
    assert bpsr.info().asynchronous
    parameter = nn.Parameter(torch.ones(1))
    with raises(ValueError, "staleness is 0"):
        plain(parameter, staleness=0)
    with warnings.catch_warnings(), raises(UserWarning, "staleness has no effect"):
        warnings.simplefilter("error")
        plain(parameter, staleness=2, asynchronous=False)
    with raises(ValueError, "no gradients to compress"):
        plain(parameter, compression_params="onebit")
    with raises(ValueError, "only synchronously"):
        imagenet18.DistributedOptimizer(torch.optim.SGD([parameter]), half=True)
