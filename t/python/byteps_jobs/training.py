"""DistributedOptimizer and DistributedDataParallel, against one process on the whole batch."""

import copy
import functools
import pickle
import warnings
from collections.abc import Sequence
from typing import Any

import bpsr
import byteps.torch as bps
import torch
from byteps.misc import imagenet18
from byteps.torch.parallel import DistributedDataParallel
from support import (
    RANK,
    RANKS,
    SIZE,
    Branches,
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
from torch.utils.checkpoint import checkpoint

Ranks = Sequence[int]


def check_the_plain_loop() -> None:
    against_one_process()
    against_one_process(make=lambda model: torch.optim.Adam(model.parameters(), lr=0.01))


def check_horovods_arguments() -> None:
    against_one_process(gradient_predivide_factor=3.0, groups=2)
    against_one_process(compression=bps.Compression.fp16, tolerance=2e-3)
    model, reference = network(), network()
    optimizer = bps.DistributedOptimizer(sgd(model), op=bps.Sum, groups=[list(model.parameters())])
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        backward(loss_of(model, 0, [RANK]))
    backward(SIZE * loss_of(reference, 0, RANKS))
    close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    with raises(AssertionError, "backward_passes_per_step"):
        backward(loss_of(model, 1, [RANK]))


def check_sums_of_separate_losses_count_once() -> None:
    model, reference = Branches(), Branches()
    bps.DistributedOptimizer(sgd(model), op=bps.Sum)
    for layer, plain in zip(model.children(), reference.children(), strict=True):
        backward(loss_of(layer, 0, [RANK]))
        backward(SIZE * loss_of(plain, 0, RANKS))
    close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def check_bad_arguments() -> None:
    model = network()
    mistakes: list[dict[str, Any]] = [
        {"named_parameters": model.parameters()},
        {"named_parameters": [*model.named_parameters()] * 2},
        {"backward_passes_per_step": 0},
        {"op": bps.Max},
        {"op": bps.Sum, "gradient_predivide_factor": 2},
        {"groups": -1},
    ]
    for mistake in mistakes:
        with raises(ValueError):
            bps.DistributedOptimizer(sgd(model), **mistake)
    with raises(NotImplementedError, "Adasum"):
        bps.DistributedOptimizer(sgd(model), op=bps.Adasum)


def check_clipping_with_and_without_synchronize() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        for step in range(4):
            model.zero_grad()
            backward(loss_of(model, step, ranks))
            is_explicit = step % 2 and len(ranks) == 1
            if is_explicit:
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            if is_explicit:
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                optimizer.step()

    against_one_process(loop)


def check_accumulation_with_a_partial_last_group() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        for epoch in range(3):
            for batch in range(10):
                backward(loss_of(model, (epoch, batch), ranks) / 4)
                if batch % 4 == 3 or batch == 9:
                    optimizer.step()
                    optimizer.zero_grad()

    with gradient_calls() as calls:
        against_one_process(loop, backward_passes_per_step=4)
    assert len(calls) == 3 * 3 * 6
    against_one_process(loop)


def check_one_rank_overflowing_makes_all_skip_the_step() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        for step in range(6):
            optimizer.zero_grad()
            before, loss = weights(model), loss_of(model, step, ranks)
            backward(scaler.scale(loss * (torch.inf if step == 3 and 2 in ranks else 1)))
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(before, weights(model)) == (step == 3)
        assert scaler.get_scale() == 128

    against_one_process(loop)


def check_a_scaler_sees_the_average_of_a_partial_last_group() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        for step in range(3):
            optimizer.zero_grad()
            loss = loss_of(model, step, ranks)
            backward(scaler.scale(loss * (torch.inf if step == 1 and 2 in ranks else 1)))
            if step == 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128

    def fused(model: nn.Module) -> torch.optim.SGD:
        return torch.optim.SGD(model.parameters(), 0.1, fused=True)

    for make in (sgd, fused):
        against_one_process(loop, make=make, backward_passes_per_step=2)


def check_parameters_unused_on_some_or_all_ranks() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        for step in range(4):
            optimizer.zero_grad()
            backward(model.loss(step, ranks))
            assert model.never.weight.grad is None
            assert (model.sometimes.weight.grad is None) == (step == 2)
            optimizer.step()

    against_one_process(loop, Branches())


def check_a_rank_with_no_backward_pass() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        for step in range(3):
            optimizer.zero_grad()
            if busy := [rank for rank in ranks if rank != step]:
                backward(loss_of(model, step, busy) * len(busy) / len(ranks))
            optimizer.step()

    against_one_process(loop)


def check_ranks_out_of_step_get_an_error() -> None:
    model = network()
    optimizer = bps.DistributedOptimizer(sgd(model))
    backward(loss_of(model, 0, [RANK]))
    if RANK:
        optimizer.step()
    with raises(bpsr.Error, "out of step"):
        backward(loss_of(model, 1, [RANK]))


def check_two_models_with_equal_names() -> None:
    def loop(models: Any, optimizers: Any, ranks: Ranks) -> None:
        for step in range(3):
            # Backward meets the models in a different order on odd ranks.
            order = (1, 0) if ranks[0] % 2 else (0, 1)
            backward(torch.stack([loss_of(models[i], (step, i), ranks) for i in order]).sum())
            optimizers[0].step()
            for optimizer in optimizers:
                optimizer.zero_grad()
            backward(loss_of(models[1], step, ranks))
            optimizers[1].step()
            optimizers[1].zero_grad()

    models, references = (nn.ModuleList([network(0), network(1)]) for _ in range(2))
    loop(models, [bps.DistributedOptimizer(sgd(m), m.named_parameters()) for m in models], [RANK])
    loop(references, [sgd(model) for model in references], RANKS)
    agree(models, references)


def check_ranks_that_reach_different_optimizers() -> None:
    def loop(models: Any, optimizers: Any, ranks: Ranks) -> None:
        for step in range(3):
            models.zero_grad()
            # In the last step, rank 0 makes no pass at all.
            if losses := [loss_of(models[r % 2], step, [r]) for r in ranks if r or step < 2]:
                backward(torch.stack(losses).sum() / len(ranks))
            if step < 2:
                nn.utils.clip_grad_norm_(models.parameters(), 0.05)
            for optimizer in optimizers:
                optimizer.step()

    models, references = (nn.ModuleList([network(0), network(1)]) for _ in range(2))
    loop(models, [bps.DistributedOptimizer(sgd(model)) for model in models], [RANK])
    loop(references, [sgd(model) for model in references], RANKS)
    agree(models, references)


def check_a_layer_shared_with_an_optimizer_that_accumulates() -> None:
    model, reference = network(), network()
    optimizer = bps.DistributedOptimizer(sgd(model))
    bps.DistributedOptimizer(sgd(model[0]), backward_passes_per_step=3)
    train(model, optimizer, [RANK])
    train(reference, sgd(reference), RANKS)
    agree(model, reference)


def check_sums_count_once_with_two_optimizers_of_one_model() -> None:
    model, reference = network(), network()
    first, _ = (bps.DistributedOptimizer(sgd(model), op=bps.Sum) for _ in range(2))
    backward(loss_of(model, 0, [RANK]) / SIZE)
    first.step()
    train(reference, sgd(reference), RANKS, steps=1)
    agree(model, reference)


def check_parameters_put_straight_into_a_group() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        optimizer.param_groups[0]["params"].extend(model[4].parameters())
        backward(loss_of(model, 0, ranks))
        optimizer.step()

    against_one_process(loop, make=lambda model: sgd(model[:4]))


def check_a_second_optimizer_takes_over() -> None:
    model, reference = network(), network()
    for _ in range(2):
        with gradient_calls() as calls:
            train(model, bps.DistributedOptimizer(sgd(model)), [RANK], steps=2)
        assert len(calls) == 2 * 6
        train(reference, sgd(reference), RANKS, steps=2)
    agree(model, reference)


def check_schedulers_new_groups_thawing_and_state_dict() -> None:
    def loop(model: Any, wrap: Any, ranks: Ranks) -> None:
        model[0].requires_grad_(False)
        optimizer = sgd(model[:3])
        early = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer = wrap(optimizer)
        assert isinstance(optimizer, torch.optim.SGD)
        train(model[:], optimizer, ranks, steps=1)
        early.step()
        model.requires_grad_(True).zero_grad()
        optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.3})
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        late = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for step in range(3):
            optimizer.zero_grad()
            backward(loss_of(model, step, ranks))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            late.step()
        assert type(pickle.loads(pickle.dumps(optimizer))) is torch.optim.SGD

    model, reference = network(), network()
    loop(model, bps.DistributedOptimizer, [RANK])
    loop(reference, lambda optimizer: optimizer, RANKS)
    agree(model, reference)


def check_closures() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            backward(loss := loss_of(model, 0, ranks))
            return loss.detach()

        optimizer.step(closure)

    def lbfgs(model: nn.Module) -> torch.optim.LBFGS:
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    against_one_process(loop)
    against_one_process(loop, make=lbfgs, tolerance=1e-4)


def check_checkpoints_that_share_a_layer() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks, reentrant: bool) -> None:
        def forward(batch: torch.Tensor) -> Any:
            batch = model[:2](batch)
            for _ in range(2):
                batch = checkpoint(model[2:4], batch, use_reentrant=reentrant)
            return checkpoint(model[4], batch, use_reentrant=reentrant)

        train(forward, optimizer, ranks, steps=2)

    for reentrant in (False, True):
        with gradient_calls() as calls:
            against_one_process(functools.partial(loop, reentrant=reentrant))
        assert len(calls) == 2 * (8 if reentrant else 6)


def check_a_backward_pass_that_raises() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        if 1 in ranks:
            hidden = model[0](values(0, 5, 6))
            hidden.register_hook(lambda _: 1 / 0)
            with raises(ZeroDivisionError):
                backward(model[1:](hidden).sum())
        train(model, optimizer, ranks)

    against_one_process(loop)


def check_a_pickled_optimizer_does_not_train_alone_in_silence() -> None:
    saved = pickle.dumps(bps.DistributedOptimizer(sgd(network())))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bps.DistributedOptimizer(pickle.loads(saved)).step()
        with raises(UserWarning, "averages nothing"):
            pickle.loads(saved).step()


def check_sparse_gradients() -> None:
    def loop(model: Any, optimizer: Any, ranks: Ranks, sparse: bool = True) -> None:
        for step in range(3):
            optimizer.zero_grad()
            for rank in ranks:
                words = values((step, rank), 1 + rank, dtype=torch.uint8).long()
                loss = model["bias"](values(rank, 2)).sum()
                if rank != step:
                    loss = loss + model["words"](words).square().sum()
                (loss / len(ranks)).backward()
            assert len(ranks) > 1 or model["words"].weight.grad.is_sparse == sparse
            optimizer.step()

    for dense in (False, True):
        torch.manual_seed(0)
        model = nn.ModuleDict({"words": nn.Embedding(30, 2, sparse=True), "bias": nn.Linear(2, 1)})
        against_one_process(
            functools.partial(loop, sparse=not dense),
            model,
            lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
            sparse_as_dense=dense,
        )


def check_sparse_adam() -> None:
    """It moves a row whose gradient is zeros, and no row that has none."""

    def loop(model: Any, optimizer: Any, ranks: Ranks) -> None:
        for step in range(4):
            optimizer.zero_grad()
            for rank in (rank for rank in ranks if rank != step):
                words = values((step, rank), 3, dtype=torch.uint8).long()
                loss = model(words).square().sum() + (step == 0) * model(torch.tensor(30)).sum()
                backward(loss / len(ranks))
            optimizer.step()

    for dense in (False, True):
        torch.manual_seed(0)
        against_one_process(
            loop,
            nn.Embedding(31, 2, sparse=True),
            lambda model: torch.optim.SparseAdam(model.parameters(), lr=0.1),
            sparse_as_dense=dense,
        )


def check_the_first_parameters_used_are_the_most_urgent() -> None:
    layers = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "abcd"})
    bps.DistributedOptimizer(sgd(layers), layers.named_parameters())
    for order in ("cadb", "bdabcb"):
        hidden = torch.ones(2)
        for name in order:
            hidden = layers[name](hidden)
        with gradient_calls() as calls:
            backward(hidden.sum())
        calls.sort(key=lambda call: -call["priority"])
        assert [call["name"].split(".")[2] for call in calls] == list(dict.fromkeys(order))


def check_join_with_uneven_data() -> None:
    model, reference = network(), network()
    optimizer, plain = bps.DistributedOptimizer(sgd(model)), sgd(reference)
    train(model, optimizer, [RANK], steps=1 + RANK)
    assert bps.join() == SIZE - 1
    bps.broadcast_parameters(model.state_dict(), SIZE - 1)
    bps.broadcast_optimizer_state(optimizer, SIZE - 1)
    for step in RANKS:
        plain.zero_grad()
        backward(loss_of(reference, step, RANKS[step:]) * (SIZE - step) / SIZE)
        plain.step()
    train(model, optimizer, [RANK])
    train(reference, plain, RANKS)
    agree(model, reference)


def check_optimizers_of_process_sets() -> None:
    # Rank 3 makes no optimizer here, and that must not upset those that all ranks make later.
    some = bps.add_process_set([0, 1, 2])
    if some.included():
        model, reference = network(), network()
        train(model, bps.DistributedOptimizer(sgd(model), process_set=some), [RANK])
        train(reference, sgd(reference), some.ranks)
        close(weights(model), weights(reference))
    bps.remove_process_set(some)
    against_one_process()


def check_a_rank_outside_the_process_set_steps_by_itself() -> None:
    some, others = bps.add_process_set([0, 2]), bps.add_process_set([1, 3])
    model, reference = network(), network()
    optimizer = bps.DistributedOptimizer(sgd(model), process_set=some)
    train(model, optimizer, [RANK])
    optimizer.synchronize()
    optimizer.load_state_dict(optimizer.state_dict())
    train(reference, sgd(reference), some.ranks if some.included() else [RANK])
    close(weights(model), weights(reference))
    # The optimizer that a rank is outside of leaves the parameters to the one that it is in.
    model, reference = network(), network()
    both = [bps.DistributedOptimizer(sgd(model), process_set=each) for each in (some, others)]
    train(model, both[RANK % 2], [RANK])
    train(reference, sgd(reference), RANKS[RANK % 2 :: 2])
    close(weights(model), weights(reference))
    assert bps.remove_process_set(some) and bps.remove_process_set(others)


def check_master_weights() -> None:
    model, reference = network().half(), network().half().float()
    masters = copy.deepcopy(reference)
    optimizer = imagenet18.DistributedOptimizer(
        sgd(masters),
        masters.named_parameters(),
        half=True,
        model=model,
        fp16_params=model.parameters(),
        fp32_params=masters.parameters(),
        loss_scale=64,
    )
    for step in range(3):
        optimizer.zero_grad()
        backward(64 * loss_of(lambda batch: model(batch.half()).float(), step, [RANK]))
        optimizer.step()
    train(reference, sgd(reference), RANKS, steps=3)
    agree(masters, reference, 1e-3)
    same(weights(model), weights(masters).half())


def check_distributed_data_parallel() -> None:
    models = [DistributedDataParallel(network(RANK + seed), device_ids=[0]) for seed in (0, 9)]
    models.append(copy.deepcopy(models[0]))
    for model, reference in zip(models, (network(0), network(9), network(0)), strict=True):
        optimizer, plain = sgd(model), sgd(reference)
        for step in range(2):
            with gradient_calls() as calls, model.no_sync():
                backward(loss_of(model, -1, [RANK]))
            assert not calls
            backward(loss_of(model, step, [RANK]))
            if step:
                model.synchronize()
            backward(loss_of(reference, -1, RANKS) + loss_of(reference, step, RANKS))
            for each in (optimizer, plain):
                each.step()
                each.zero_grad()
        agree(model.module, reference)


def check_distributed_data_parallel_shares_buffers() -> None:
    for shares in (True, False):
        model = DistributedDataParallel(nn.BatchNorm1d(3), broadcast_buffers=shares)
        backward(model(values(RANK, 5, 3)).sum())
        model.eval()(torch.ones(1, 3))
        close(model.module.running_mean, 0.1 * values(0 if shares else RANK, 5, 3).mean(0))


def check_one_machine_compresses_its_sum() -> None:
    parameter = nn.Parameter(torch.zeros(20_000))
    bps.DistributedOptimizer(torch.optim.SGD([parameter]), compression_params="topk:100")
    gradients = [values(("sum first", rank), 20_000) for rank in RANKS]
    backward(parameter @ gradients[RANK])
    mean = torch.stack(gradients).mean(0)
    close(parameter.grad, mean * (mean.abs() >= mean.abs().topk(100).values[-1]))
