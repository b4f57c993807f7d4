"""CrossBarrier, which must give the very bits that DistributedOptimizer does."""

import copy
import functools
import io
from collections.abc import Callable
from typing import Any

import byteps.torch as bps
import numpy as np
import torch
from byteps.torch.cross_barrier import CrossBarrier
from support import (
    RANK,
    RANKS,
    Branches,
    agree,
    backward,
    close,
    loss_of,
    network,
    raises,
    same,
    sgd,
    train,
    values,
    weights,
)
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook


def against_the_plain_loop(
    loop: Callable[[Any, Any], object],
    model: nn.Module | None = None,
    make: Any = sgd,
    **options: Any,
) -> None:
    model = network() if model is None else model
    reference = copy.deepcopy(model)
    seen = loop(model, CrossBarrier(model, make(model), model.named_parameters(), **options))
    same(seen, loop(reference, bps.DistributedOptimizer(make(reference), **options)))
    agree(model, reference, 0)


def with_a_schedule(kind: Any, **options: Any) -> None:
    def make(model: Any) -> Any:
        groups = [{"params": model[0].parameters()}, {"params": model[1:].parameters(), "lr": 0.03}]
        return kind(groups, **{"lr": 0.01} | copy.deepcopy(options))

    def loop(model: Any, optimizer: Any, ranks: Any = (RANK,)) -> Any:
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for step in range(5):
            optimizer.zero_grad()
            backward(loss_of(model, step, ranks))
            optimizer.step()
            scheduler.step()
        return optimizer.state_dict()["state"]

    model, alone = network(), network()
    against_the_plain_loop(loop, model, make)
    loop(alone, make(alone), RANKS)
    close(weights(model), weights(alone))


def check_sgd() -> None:
    with_a_schedule(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1)


def check_adam() -> None:
    with_a_schedule(optim.Adam, amsgrad=True, lr=torch.tensor(0.01))


def check_adamw() -> None:
    with_a_schedule(optim.AdamW, foreach=True)


def check_rmsprop() -> None:
    with_a_schedule(optim.RMSprop, momentum=0.5, centered=True, eps=1e-4)


def check_adagrad() -> None:
    with_a_schedule(optim.Adagrad, lr_decay=0.1)


def check_optimizers_and_hooks_that_need_a_whole_step() -> None:
    class Normalized(optim.SGD):
        def step(self) -> None:
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
            super().step()

    def loop(model: Any, optimizer: Any) -> None:
        train(model, optimizer, [RANK])

    against_the_plain_loop(loop, make=lambda model: Normalized(model.parameters(), lr=1))
    with register_optimizer_step_post_hook(
        lambda optimizer, *_: optimizer.param_groups[0]["params"][0].data.mul_(0.5)
    ):
        against_the_plain_loop(loop)


def check_backward_and_step_do_not_wait_for_other_ranks() -> None:
    model, reference = network(), network()
    optimizer = CrossBarrier(model, sgd(model))
    if RANK:
        bps.barrier()
    train(model, optimizer, [RANK], steps=1)
    model.zero_grad()
    optimizer.zero_grad(set_to_none=False)
    assert next(model.parameters()).device.type == "cpu"
    if not RANK:
        bps.barrier()
    train(reference, sgd(reference), RANKS, steps=1)
    agree(model, reference)


def check_parameters_used_outside_their_own_module() -> None:
    def loop(model: Any, optimizer: Any) -> None:
        def forward(batch: torch.Tensor) -> Any:
            batch = batch @ torch.cat(tensors=[model["tied"].weight] * 2)
            rows = batch.unsqueeze(1).expand(-1, 2, -1)
            return model["tied"](model["attention"](rows, rows, rows)[0][:, 0] + batch)

        train(forward, optimizer, [RANK])

    torch.manual_seed(0)
    attention = nn.MultiheadAttention(6, 2, batch_first=True)
    against_the_plain_loop(loop, nn.ModuleDict({"attention": attention, "tied": nn.Linear(6, 3)}))


def check_whoever_looks_between_steps_sees_new_weights() -> None:
    def saved(model: nn.Module) -> Any:
        torch.save(list(model.parameters()), stream := io.BytesIO())
        return torch.load(io.BytesIO(stream.getvalue()))

    def evaluated(model: nn.Module) -> Any:
        with torch.inference_mode(), torch.autocast("cpu"):
            return model(values(0, 2, 6))

    def loop(model: Any, optimizer: Any) -> Any:
        seen = []
        looks: list[Any] = [
            evaluated,
            saved,
            lambda model: copy.deepcopy(model.state_dict()),
            lambda model: weights(copy.deepcopy(model)),
            lambda model: [parameter.data.clone() for parameter in model.parameters()],
            lambda model: copy.deepcopy(optimizer.state_dict()),
        ]
        for look in looks:
            train(model, optimizer, [RANK], steps=1)
            if RANK == 0:
                seen.append(look(model))
        return seen

    against_the_plain_loop(loop)


def check_aliases_see_new_weights() -> None:
    makers: list[Callable[[Any], Any]] = [
        lambda parameter: parameter.data,
        lambda parameter: parameter.detach().t(),
        lambda parameter: parameter[1:],
        lambda parameter: parameter.detach().numpy(),
        lambda parameter: parameter.untyped_storage(),
        nn.Parameter,
    ]

    def loop(model: Any, optimizer: Any) -> Any:
        seen = []
        for make in makers:
            alias = make(model[2].weight)
            train(model, optimizer, [RANK], steps=2)
            seen.append(alias.tolist())
        del alias
        kept, clamped = model[0].state_dict(), model[4].weight.data
        for _ in range(2):
            train(model, optimizer, [RANK], steps=1)
            clamped.clamp_(-0.1, 0.1)
            seen.append(kept["bias"].tolist())
        return seen

    against_the_plain_loop(loop)


def check_a_use_that_no_guard_sees_raises() -> None:
    model = nn.Linear(1, 1)
    optimizer, before = CrossBarrier(model, optim.SGD(model.parameters(), lr=1)), model.bias.item()
    backward(model(torch.ones(1)))
    optimizer.step()
    alias = torch.zeros(1)
    alias.data = model.bias
    with raises(RuntimeError, "CrossBarrier has yet to update"):
        alias.item()
    optimizer.synchronize()
    close(alias.item(), before - 1)


def check_memory_that_torch_does_not_own_has_new_weights() -> None:
    model = nn.Linear(1, 1)
    model.bias = nn.Parameter(torch.from_numpy(array := np.zeros(1, np.float32)))
    optimizer = CrossBarrier(model, optim.SGD(model.parameters(), lr=1))
    backward(model(torch.ones(1)))
    optimizer.step()
    assert array == -1 and type(model.weight) is not nn.Parameter


def check_clipping_and_scaling_see_averaged_gradients() -> None:
    def loop(model: Any, optimizer: Any) -> None:
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        for step in range(4):
            optimizer.zero_grad()
            loss = loss_of(model, step, [RANK])
            backward(scaler.scale(loss * (torch.inf if step == 1 and RANK == 2 else 1)))
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

    against_the_plain_loop(loop)


def check_unused_parameters() -> None:
    def loop(model: Any, optimizer: Any, set_to_none: bool) -> None:
        for step in range(5):
            optimizer.zero_grad(set_to_none)
            backward(model.loss(step, [RANK]))
            optimizer.step()

    for set_to_none in (True, False):
        against_the_plain_loop(functools.partial(loop, set_to_none=set_to_none), Branches())


def check_zeroed_gradients_keep_their_layout() -> None:
    model = nn.Linear(6, 3)
    model.weight = nn.Parameter(values(0, 6, 3).t())
    optimizer = CrossBarrier(model, sgd(model))
    train(model, optimizer, [RANK], steps=1)
    optimizer.zero_grad(set_to_none=False)
    assert model.weight.grad is not None and model.weight.grad.stride() == (1, 3)


def check_accumulation() -> None:
    def loop(model: Any, optimizer: Any, ranks: Any = (RANK,)) -> None:
        for batch in range(8):
            backward(loss_of(model, batch, ranks))
            if batch % 3 == 2 or batch == 7:
                optimizer.step()
                optimizer.zero_grad()

    against_the_plain_loop(loop, backward_passes_per_step=3)
    model, alone = network(), network()
    loop(model, CrossBarrier(model, sgd(model)))
    loop(alone, sgd(alone), RANKS)
    agree(model, alone)


def check_the_last_step_waits() -> None:
    model, reference = network(), network()
    train(model, CrossBarrier(model, sgd(model), num_steps=4), [RANK])
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    train(reference, sgd(reference), RANKS)
    agree(model, reference)
    with raises(ValueError, "LBFGS"):
        CrossBarrier(model, optim.LBFGS(model.parameters()))


def check_a_second_optimizer_keeps_the_firsts_last_step() -> None:
    model, reference = network(), network()
    for _ in range(2):
        train(model, CrossBarrier(model, sgd(model)), [RANK], steps=2)
        train(reference, sgd(reference), RANKS, steps=2)
    agree(model, reference)
