"""DistributedOptimizer in a job with BYTEPS_ENABLE_ASYNC=1, where each rank is a machine."""

import copy
import itertools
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
    for seed, share in [(10, False), (11, True)]:
        if RANK == 0:
            model.load_state_dict(network(seed).state_dict())
        if share:
            optimizer.share_weights()
        train(model, optimizer, [RANK], steps=2)
        agree(model, network(seed), 0)


def climbing(size: int = 6, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """A parameter that starts from 0, and a function that takes steps which add to it."""
    parameter = nn.Parameter(torch.zeros(size, dtype=dtype))
    optimizer = plain(parameter, **options)

    def climb(steps: int, height: Any = 1) -> None:
        for _ in range(steps):
            parameter.grad = torch.zeros_like(parameter) - height
            optimizer.step()

    return parameter, optimizer, climb


def check_one_ranks_change_is_kept_with_all_steps() -> None:
    changes = [
        lambda p: p.data.add_(64),
        lambda p: p.detach().view(2, 3).add_(64),
        lambda p: setattr(p, "data", p.data + 64),
    ]
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.complex64):
        parameter, optimizer, climb = climbing(dtype=dtype)
        for change in changes:
            climb(1)
            if RANK == 1:
                change(parameter)
            climb(2)
            settle(optimizer)
            bps.barrier()
        assert parameter.tolist() == [3 * (64 + 3 * SIZE)] * 6


def check_a_checkpoint_that_every_rank_loads_counts_once() -> None:
    """The ranks have seen different weights, and whichever comes first, only later steps stay."""
    for first in (0, SIZE - 1, None):
        parameter, optimizer, climb = climbing(staleness=100)
        climb(1)
        for rank in RANKS:
            climb(3 * (rank == RANK))
            bps.barrier()
        checkpoint = torch.tensor([100.0, -100, 0, 7, 2, 50])
        parameter.data.copy_(checkpoint)
        climb(2 * (first == RANK))
        bps.barrier()
        climb(2 * (first != RANK))
        settle(optimizer)
        same(parameter.detach(), checkpoint + 2 * SIZE)
        bps.join()


def check_taking_the_newest_ranks_weights_repeats_no_step() -> None:
    """In a pair, only one rank's weights change by that."""
    pairs = [bps.add_process_set(ranks) for ranks in ([0, 1], [2, 3])]
    pair, root = pairs[RANK // 2], RANK // 2 * 2
    for is_broadcast, first in itertools.product((False, True), (0, 1)):
        parameter, optimizer, climb = climbing(process_set=pair)
        climb(1)
        bps.barrier()
        climb(5 * (root == RANK))
        if is_broadcast:
            bps.broadcast_parameters([parameter], root, process_set=pair)
        else:
            parameter.detach().copy_(bps.broadcast(parameter.detach(), root, process_set=pair))
        for turn in (first, 1 - first):
            climb(turn == RANK % 2)
            bps.barrier()
        optimizer.pull_weights()
        assert parameter.tolist() == [2 + 5 + 2] * 6
    assert all(map(bps.remove_process_set, pairs))


def check_a_checkpoint_replaces_weights_that_have_blown_up() -> None:
    parameter, optimizer, climb = climbing()
    climb(1, 1e20)
    settle(optimizer)
    bps.barrier()
    parameter.data.copy_(checkpoint := values("checkpoint", 6))
    optimizer.pull_weights()
    settle(optimizer)
    same(parameter.detach(), checkpoint)
    bps.barrier()
    climb(1, torch.nan)
    optimizer.zero_grad()
    parameter.data.copy_(checkpoint)
    with raises(bpsr.Error, "NaN.*share_weights"):
        optimizer.step()
    optimizer.share_weights()
    optimizer.pull_weights()
    same(parameter.detach(), checkpoint)


def check_every_rank_clamps_after_every_step() -> None:
    """The last element is never clamped, and so counts the steps."""
    parameter, optimizer, climb = climbing(staleness=3)
    for _ in range(15):
        climb(1, torch.tensor([1.0, 1, 1, -1, -1, 1]))
        parameter.data[:5].clamp_(-3, 3)
    bps.join()
    optimizer.pull_weights()
    settle(optimizer)
    assert parameter.tolist() == [3, 3, 3, -3, -3, 15 * SIZE]


def check_changes_that_ranks_make_at_once_dont_overshoot_or_cost_steps() -> None:
    parameter, optimizer, climb = climbing()
    climb(1, 16)
    settle(optimizer)
    for rank in RANKS:
        bps.barrier()
        climb(rank == RANK, 2)
    bps.barrier()
    parameter.data.mul_(0.5)
    optimizer.pull_weights()
    settle(optimizer)
    assert (parameter >= 8 * SIZE).all() and (parameter <= 10 * SIZE).all()
    bps.barrier()
    start = parameter.detach().clone()
    for _ in range(8):
        parameter.data.sub_(2**-10)
        climb(1)
    settle(optimizer)
    lost = start + 8 * SIZE - parameter
    assert (lost > 0).all() and (lost <= 8 * SIZE * 2**-10).all()


def check_a_change_after_the_last_step_is_in_every_ranks_pull() -> None:
    parameter, optimizer, climb = climbing()
    climb(1)
    settle(optimizer)
    if RANK == SIZE - 1:
        parameter.data.add_(100)
    bps.join()
    for rank in RANKS:
        if rank == RANK:
            optimizer.pull_weights()
        bps.barrier()
    assert (parameter == SIZE + 100).all()


def check_pruned_weights_stay_zero() -> None:
    parameter, optimizer, climb = climbing()
    mask = torch.tensor([1.0, 0, 1, 0, 0, 1])
    climb(1 + 2 * RANK, 0.1)
    parameter.data.mul_(mask)
    climb(3, 0.1 * mask)
    settle(optimizer)
    same(parameter.detach() * (1 - mask), torch.zeros(6))
    close(parameter.detach(), 0.1 * mask * sum(4 + 2 * rank for rank in RANKS))


def check_a_new_optimizer_keeps_the_steps_that_rank_0_has_not_pulled() -> None:
    parameter, _, climb = climbing()
    climb(1)
    bps.barrier()
    climb(RANK)
    settle(plain(parameter))
    assert parameter.tolist() == [SIZE + sum(RANKS)] * 6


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
    odd = bps.add_process_set([1, 3])
    parameter = nn.Parameter(torch.tensor([10.0 * RANK]))
    descend(parameter, optimizer := plain(parameter, process_set=odd), RANK)
    bps.barrier()
    optimizer.pull_weights()
    assert parameter == (10 - 1 - 3 if RANK % 2 else 9 * RANK)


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
        with raises(bpsr.Error, r"\b2\D*rank\D*3" if other else r"unbounded\D*rank\D*2"):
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
