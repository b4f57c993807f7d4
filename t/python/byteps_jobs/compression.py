"""Compression in bpsr, DDP's hook and byteps.torch, against bpsr-compression(7) in float64.

Each rank is a machine, and BPSR_COMPRESSION is topk:0.01.
"""

import copy
import pathlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import bpsr.elastic
import bpsr.torch
import byteps.torch as bps
import numpy as np
import torch
import torch.distributed as dist
from bpsr._compression import Choice
from bpsr.torch import CompressionState, _momentum, compression_hook
from byteps.misc import imagenet18
from byteps.torch.cross_barrier import CrossBarrier
from support import (
    RANK,
    SIZE,
    backward,
    close,
    everyones,
    gradient_calls,
    raises,
    same,
    values,
    weights,
)
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

SHAPES = [(128, 128), (7,), (130, 130), (128, 128)]
LEAST_COMPRESSED = 65536 // 4
NESTEROV = {"compressor": "topk", "k": 0.005, "ef": "vanilla", "momentum": "nesterov"}
MOMENTUM, DECAY, STEPS = 0.8, 0.01, 6
OVERFLOWING_STEP = 2

dist.init_process_group(
    "bpsr", (pathlib.Path(sys.argv[1]).resolve() / "store").as_uri(), rank=RANK, world_size=SIZE
)


class TopK:
    """One name's averages, for a tensor that is a single record, or too small to compress."""

    def __init__(self, share: float = 0.01) -> None:
        self.share = share
        self.velocities: list[Any] = [0] * SIZE
        self.residuals: list[Any] = [0] * (SIZE + 1)
        self.rate = self.scale = 0.0

    def _send(self, node: int, x: Tensor, factor: float) -> Tensor:
        if x.numel() < LEAST_COMPRESSED:
            return x
        self.residuals[node] *= factor
        if not x.isfinite().all():
            return torch.full_like(x, torch.nan)
        whole = x + self.residuals[node]
        least = whole.abs().flatten().topk(int(self.share * x.numel())).values[-1]
        sent = whole * (whole.abs() >= least)
        self.residuals[node] = whole - sent
        return sent

    def __call__(
        self, gradients: Tensor, momentum: float = 0, rate: float = 0, scale: float = 0
    ) -> Tensor:
        growth = scale / self.scale if self.scale else 1
        factor = growth * (self.rate / rate if self.rate else 1)
        self.rate, self.scale = rate, scale
        sent = []
        for rank, x in enumerate(gradients.double()):
            self.velocities[rank] *= growth
            if momentum and x.isfinite().all():
                self.velocities[rank] = momentum * self.velocities[rank] + x
                x = x + momentum * self.velocities[rank]
            sent.append(self._send(rank, x, factor))
        return self._send(SIZE, torch.stack(sent).mean(0), factor)


def push_pull(x: Tensor, **options: Any) -> Tensor:
    return torch.from_numpy(bpsr.push_pull(x, **options))


# ---- bpsr.push_pull ----


def check_push_pull_follows_momentum_rate_and_scale() -> None:
    for shape in SHAPES[:3]:
        reference = TopK(0.005)
        for step, (rate, scale) in enumerate([(0.1, 4), (0.05, 4), (0.2, 2), (0.2, 16)]):
            xs = everyones(("paced", step), *shape) * scale
            pace = {"momentum": MOMENTUM, "learning_rate": rate, "loss_scale": scale}
            mean = push_pull(xs[RANK], name=f"paced {shape}", compression="topk:0.5%", **pace)
            close(mean.double(), reference(xs, MOMENTUM, rate, scale))


def check_the_variable_touches_only_large_float_gradients() -> None:
    xs = everyones("marked", *SHAPES[0])
    close(push_pull(xs[RANK], name="marked", gradient=True).double(), TopK()(xs))
    close(push_pull(xs[RANK], name="marked", gradient=True, compression="none"), xs.mean(0))
    close(push_pull(xs[RANK], name="marked"), xs.mean(0))
    close(push_pull(xs[RANK, 1:], name="marked", gradient=True), xs.mean(0)[1:])
    close(bps.push_pull(xs[RANK]), xs.mean(0))
    total = xs[RANK].clone()
    dist.all_reduce(total)
    close(total, xs.sum(0))
    counts = everyones("marked", *SHAPES[0], dtype=torch.int64)
    same(push_pull(counts[RANK], average=False, name="marked", gradient=True), counts.sum(0))


def check_every_method_gives_all_ranks_the_same_bits() -> None:
    xs = everyones("methods", 40_000)
    bounds = {"fp16": 1e-3, "bf16": 1e-2, "int8": 0.03, "dithering:4": 1, "onebit": 1}
    for method, bound in (bounds | {"topk:0.1": 1, "randomk:0.1": 1}).items():
        mean = push_pull(xs[RANK], name=method, compression=method)
        assert 1e-5 < (mean - xs.mean(0)).norm() / xs.mean(0).norm() < bound, method
        same(bps.allgather(mean), mean.repeat(SIZE))


def check_top_k_keeps_the_last_of_100000_halves_and_survives_an_overflow() -> None:
    plain = (values("halves", 100_000) / 100).half()
    plain[-1] = 60
    overflowed = plain.clone()
    overflowed[-2] = torch.inf
    for step, x in enumerate([plain, overflowed if RANK == 1 else plain, plain, plain]):
        mean = push_pull(x, name="halves", compression="topk:0.01")
        if step == 1:
            assert not mean[-2].isfinite()
        else:
            assert mean[-1] == 60 and mean.isfinite().all()
            assert 900 < mean.count_nonzero() <= 1000


def check_bad_choices_fail_every_rank_and_the_next_call_works() -> None:
    x = np.ones(LEAST_COMPRESSED, np.float32)
    good = {"x": x, "name": "choices", "compression": "bf16"}
    mistakes: list[tuple[dict[str, Any], str]] = [
        ({"compression": "zip"}, "the compressors are"),
        ({"compression": 0.01}, "must be text"),
        ({"momentum": 1}, "below 1"),
        ({"learning_rate": "0.1"}, "must be a number"),
        ({"loss_scale": np.inf}, "finite"),
        ({"x": x.astype(np.int32)}, "floating-point"),
    ]
    for mistake, text in mistakes:
        with raises(bpsr.Error, text if RANK == 1 else "rank 1's call was refused"):
            bpsr.push_pull(**good | (mistake if RANK == 1 else {}))
    with raises(bpsr.Error, "int8"):
        bpsr.push_pull(**good | ({"compression": "int8"} if RANK == 1 else {}))
    with raises(bpsr.Error, "kept by name"):
        bpsr.push_pull(x, compression="onebit")
    assert (bpsr.push_pull(**good) == 1).all()


# ---- Training ----


class Dictated(nn.Module):
    """Its gradients are its inputs, so the reference has the very same ones."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(values(place, *shape) for place, shape in enumerate(SHAPES))

    def forward(self, gradients: list[Tensor]) -> Tensor:
        pairs = zip(self.tensors, gradients, strict=True)
        return torch.stack([(tensor * gradient).sum() for tensor, gradient in pairs]).sum()


def gradients_at(step: int, overflow: bool = False) -> list[Tensor]:
    """Every rank's, for each parameter."""
    gradients = [everyones((step, place), *shape) for place, shape in enumerate(SHAPES)]
    if overflow and step == OVERFLOWING_STEP:
        gradients[0][1, 5, 5] = torch.inf
    return gradients


def rate_at(step: int) -> float:
    return 0.1 * (1, 2, 0.5)[step % 3]


def sgd(model: nn.Module, **options: Any) -> torch.optim.SGD:
    return torch.optim.SGD(
        model.parameters(), **{"lr": 1, "momentum": MOMENTUM, "weight_decay": DECAY, **options}
    )


def new_scaler() -> torch.amp.GradScaler:
    return torch.amp.GradScaler("cpu", init_scale=64, growth_interval=2)


def train(model: nn.Module, optimizer: Any, scaler: Any = None, steps: int = STEPS) -> Tensor:
    """With a scaler, one rank overflows in one step."""
    stepper = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate_at(step)
        optimizer.zero_grad()
        own = [each[RANK] for each in gradients_at(step, overflow=scaler is not None)]
        backward(stepper.scale(model(own)))
        stepper.step(optimizer)
        stepper.update()
    result = weights(model)
    same(bps.allgather(result), result.repeat(SIZE))
    return result.double()


def expected(share: float = 0.01, is_moved: bool = False, is_scaled: bool = False) -> Tensor:
    """is_moved puts the momentum in the compressor, which then follows the learning rate too."""
    finals = []
    for place, start in enumerate(Dictated().tensors):
        weight, average, velocity = start.detach().double(), TopK(share), 0
        for step in range(STEPS):
            scale = (64, 64, 128, 64, 64, 128)[step] if is_scaled else 1
            gradients, rate = gradients_at(step, is_scaled)[place] * scale, rate_at(step)
            mean = average(gradients, MOMENTUM * is_moved, rate * is_moved, scale) / scale
            if is_scaled and step == OVERFLOWING_STEP:
                continue
            if is_moved:
                weight = weight - rate * (mean + DECAY / (1 - MOMENTUM) * weight)
            else:
                velocity = MOMENTUM * velocity + mean + DECAY * weight
                weight = weight - rate * velocity
        finals.append(weight.flatten())
    return torch.cat(finals)


def hooked(model: nn.Module, state: object, hook: Callable[..., Any] = compression_hook) -> Any:
    wrapper = DistributedDataParallel(model, bucket_cap_mb=0.05)
    wrapper.register_comm_hook(state, hook)
    return wrapper


def check_the_hook_leaves_the_optimizer_alone() -> None:
    for state, share in [(None, 0.01), (dist.group.WORLD, 0.01), ("Top-K:0.5%", 0.005)]:
        optimizer = sgd(model := Dictated())
        close(train(hooked(model, state), optimizer), expected(share))
        assert all("momentum_buffer" in optimizer.state[each] for each in model.parameters())


def check_the_hook_takes_the_momentum_that_it_is_asked_to() -> None:
    optimizer = sgd(model := Dictated())
    result = train(hooked(model, NESTEROV), optimizer, new_scaler())
    close(result, expected(0.005, is_moved=True, is_scaled=True))
    assert optimizer.state_dict()["param_groups"][0]["momentum"] == MOMENTUM


def check_the_hook_survives_a_bucket_rebuild_and_an_overflow() -> None:
    sizes = []

    def watching(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        sizes.append([parameter.numel() for parameter in bucket.parameters()])
        return compression_hook(state, bucket)

    optimizer, scaler = sgd(model := Dictated()), new_scaler()
    state = CompressionState(optimizer=optimizer, scaler=scaler)
    close(train(hooked(model, state, watching), optimizer, scaler), expected(is_scaled=True))
    assert sizes[0] not in sizes[1:], sizes


def check_the_hook_follows_the_scale_in_a_static_graphs_first_step() -> None:
    optimizer = sgd(model := Dictated())
    wrapper = DistributedDataParallel(model, static_graph=True)
    wrapper.register_comm_hook(None, compression_hook)
    close(train(wrapper, optimizer, new_scaler()), expected(is_scaled=True))


def check_the_momentum_is_that_of_the_optimizer_that_steps() -> None:
    model = Dictated()
    first, later = torch.optim.Adam(model.parameters()), sgd(model)
    wrapper = hooked(model, NESTEROV)
    for optimizer, momentum in [(first, 0), (later, MOMENTUM)]:
        train(wrapper, optimizer, steps=1)
        with gradient_calls() as calls:
            train(wrapper, optimizer, steps=1)
        assert {call.get("momentum", 0) for call in calls} == {momentum}


def check_an_unpickled_state_still_takes_the_momentum() -> None:
    text = CompressionState(NESTEROV)._choice.text
    of_0_1 = CompressionState()
    of_0_1._choice = Choice.__new__(Choice)
    vars(of_0_1._choice).update(text=text, move_momentum=True)
    for saved in (CompressionState(NESTEROV), of_0_1):
        with mock.patch.object(_momentum, "watch_steps") as watch:
            state = copy.deepcopy(saved)
        assert watch.called, "a new process would apply the momentum twice"
        optimizer = sgd(model := Dictated())
        close(train(hooked(model, state), optimizer), expected(0.005, is_moved=True))


def check_optimizers_that_bpsr_has_no_part_in_are_as_they_were() -> None:
    class Lazy(torch.optim.Optimizer):
        def __init__(self, parameters: Any) -> None:
            self.optimizer = torch.optim.SGD
            super().__init__(parameters, {})

    model = nn.Linear(2, 2)
    optimizers = [sgd(model), Lazy(model.parameters())]
    for optimizer in optimizers:
        optimizer.load_state_dict(optimizer.state_dict())
    # Module.to does this to tensor subclasses, and torch refuses if there is a weak reference.
    torch.utils.swap_tensors(model.bias, nn.Parameter(torch.ones(2)))
    same(model.bias, torch.ones(2))


def check_only_the_hook_compresses_for_torchs_ddp() -> None:
    means = [each.mean(0) for each in gradients_at(0)]
    for wrap in (DistributedDataParallel, lambda model: hooked(model, "none")):
        model = wrap(Dictated())
        backward(model([each[RANK] for each in gradients_at(0)]))
        close([parameter.grad for parameter in model.parameters()], means)


def check_only_plain_sgd_gives_up_its_momentum() -> None:
    for make in (lambda m: torch.optim.Adam(m.parameters()), lambda m: sgd(m, dampening=0.5)):
        results = []
        for params in (NESTEROV, "topk:0.005"):
            model = Dictated()
            results.append(train(hooked(model, params), make(model), steps=3))
        same(*results)


def check_momentum_in_the_compressor_refuses_two_exchanges_in_a_step() -> None:
    model = Dictated()
    bps.DistributedOptimizer(optimizer := sgd(model), compression_params=NESTEROV)
    own = [each[RANK] for each in gradients_at(0)]
    backward(model(own))
    optimizer.zero_grad()
    backward(model(own))
    with raises(ValueError, "no_sync"):
        backward(model(own))


def check_a_rank_in_ddps_join_follows_the_others_schedule_and_scale() -> None:
    for params in ("onebit", NESTEROV):
        optimizer, scaler = sgd(model := Dictated(), lr=0.1), new_scaler()
        wrapper = hooked(model, params)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        with wrapper.join():
            for step in range(1 + 2 * RANK):
                optimizer.zero_grad()
                backward(scaler.scale(wrapper([each[RANK] for each in gradients_at(step)])))
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
        assert weights(model).isfinite().all()
        same(bps.allgather(weights(model)), weights(model).repeat(SIZE))


def check_the_hook_refuses_what_it_cannot_use() -> None:
    with raises(ValueError, "one of none"):
        CompressionState({"compressor": "zip"})
    with raises(ValueError, "state is a float"):
        compression_hook(0.01, None)


def check_compression_params() -> None:
    for given, result in [
        (None, expected()),
        ("topk:0.005", expected(0.005)),
        (NESTEROV, expected(0.005, is_moved=True)),
        (NESTEROV | {"momentum": None}, expected(0.005)),
    ]:
        optimizer = bps.DistributedOptimizer(sgd(model := Dictated()), compression_params=given)
        close(train(model, optimizer), result)


def check_the_optimizer_follows_a_scaler_through_an_overflow() -> None:
    for is_told in (False, True):
        model, scaler = Dictated(), new_scaler()
        optimizer = bps.DistributedOptimizer(sgd(model), scaler=scaler if is_told else None)
        close(train(model, optimizer, scaler), expected(is_scaled=True))


def check_the_other_wrappers_compress_alike() -> None:
    for params in ("topk:0.005", NESTEROV):
        options, result = {"compression_params": params}, expected(0.005, params is NESTEROV)
        model = Dictated()
        close(train(model, CrossBarrier(model, sgd(model), **options)), result)
        model = Dictated()
        close(train(model, imagenet18.DistributedOptimizer(sgd(model), **options)), result)
        model = bps.parallel.DistributedDataParallel(Dictated(), **options)
        close(train(model, sgd(model)), result)


# ---- Checkpoints ----


def trained(params: object = None, steps: int = 2) -> tuple[Dictated, Any]:
    optimizer = bps.DistributedOptimizer(sgd(model := Dictated()), compression_params=params)
    train(model, optimizer, steps=steps)
    return model, optimizer


def next_gradient(model: nn.Module, optimizer: Any) -> Tensor:
    optimizer.zero_grad()
    backward(model([each[RANK] for each in gradients_at(9)]))
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def check_a_checkpoint_of_release_0_1_starts_the_state_afresh() -> None:
    model, optimizer = trained()
    saved = optimizer.state_dict()
    optimizer.load_state_dict({key: saved[key] for key in ("state", "param_groups")})
    same(next_gradient(model, optimizer), next_gradient(*trained(steps=0)))


def check_a_state_that_was_loaded_before_wrapping_survives_the_broadcast() -> None:
    model, optimizer = trained(NESTEROV)
    plain = sgd(resumed := Dictated())
    plain.load_state_dict(optimizer.state_dict())
    bps.DistributedOptimizer(plain, compression_params=NESTEROV)
    bps.broadcast_optimizer_state(plain, 0)
    same(next_gradient(resumed, plain), next_gradient(model, optimizer))


def check_a_models_next_optimizer_may_load_before_it_is_wrapped() -> None:
    model, optimizer = trained()
    saved = optimizer.state_dict()
    result = next_gradient(model, optimizer)
    (plain := sgd(model)).load_state_dict(saved)
    same(next_gradient(model, bps.DistributedOptimizer(plain)), result)


def check_rank_0_alone_saves_and_loads_and_all_get_its_momentum() -> None:
    params = {"compressor": "none", "momentum": "nesterov"}
    model, optimizer = trained(params)
    saved = optimizer.state_dict() if RANK == 0 else None
    train(model, optimizer)
    if saved is not None:
        optimizer.load_state_dict(saved)
    bps.broadcast_optimizer_state(optimizer, 0)
    first, second, last = (torch.cat([g.flatten(1) for g in gradients_at(n)], 1) for n in (0, 1, 9))
    velocity = MOMENTUM * (MOMENTUM * first[0] + second[0]) + last.mean(0)
    close(next_gradient(model, optimizer), last.mean(0) + MOMENTUM * velocity)


def check_a_run_without_compression_drops_a_state_that_it_has_loaded() -> None:
    saved, optimizer = trained()[1].state_dict(), sgd(model := Dictated())
    optimizer.load_state_dict(saved)
    same(optimizer.state_dict()["bpsr_compression"], saved["bpsr_compression"])
    backward(model([each[0] for each in gradients_at(0)]))
    optimizer.step()
    assert set(optimizer.state_dict()) == {"state", "param_groups"}


def check_master_weights_keep_their_halves_state() -> None:
    def build(saved: Any = None) -> tuple[nn.Module, Any]:
        masters, model = Dictated(), Dictated()
        optimizer = sgd(masters)
        if saved is not None:
            optimizer.load_state_dict(saved)
        lists = {"fp16_params": model.parameters(), "fp32_params": masters.parameters()}
        return model, imagenet18.DistributedOptimizer(
            optimizer, half=True, loss_scale=1, compression_params=NESTEROV, **lists
        )

    model, optimizer = build()
    close(train(model, optimizer), expected(0.005, is_moved=True))
    same(next_gradient(*build(optimizer.state_dict())), next_gradient(model, optimizer))


def check_state_dies_with_its_optimizer_and_its_group() -> None:
    model, optimizer = trained()
    name = next(f"byteps.{name}" for name, _ in optimizer._reducer.parameters())
    assert bpsr.get_compression_state(name) is not None
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer = bps.DistributedOptimizer(sgd(model))
    same(next_gradient(model, optimizer), next_gradient(*trained(steps=0)))
    assert bpsr.get_compression_state(name) is None
    x = values(RANK, LEAST_COMPRESSED)
    results = [
        push_pull(x, name="w", compression="onebit", group=bpsr.new_group(range(SIZE), "brief"))
        for _ in range(2)
    ]
    same(*results)


def check_numpys_calls_and_its_elastic_state_restore_a_names_state() -> None:
    def mean(step: int) -> Tensor:
        x = values((step, RANK), LEAST_COMPRESSED)
        return push_pull(x, name="restored", compression="onebit", momentum=0.5)

    state = bpsr.elastic.State()
    first = mean(0)
    saved = bpsr.get_compression_state("restored")
    state.save()
    second = mean(1)
    assert not torch.equal(mean(1), second)
    state.restore()
    same(mean(1), second)
    bpsr.set_compression_state(saved.tobytes(), "restored")
    same(mean(1), second)
    bpsr.free_compression_state("restored")
    same(mean(0), first)
    with raises(bpsr.Error, "give the saved bytes"):
        bpsr.set_compression_state(np.ones(200), "restored")


def check_bad_compression_params() -> None:
    mistakes: list[tuple[Any, str]] = [
        (0.01, "give text"),
        ("onbit", "the compressors are none"),
        ("topk:0", 'the compressor is "topk:0", but it needs a share between'),
        ("onebit,seed=1", "seed is only for"),
        ("topk:0.01," * 200, "too long"),
        ({"compressor": "randomk", "k": 1.5}, "a whole count"),
        ({"compressor": "topk", "k": 1.0}, "to keep every element use none"),
        ({"compressor": "dithering", "k": 4, "normalize": "l2", "ef": "vanilla"}, "diverges"),
        ({"compresor": "topk"}, "its keys are"),
        ({"compressor": "onebit", "momentum_mu": 0.9}, "its keys are"),
        ({"compressor": "topk"}, "a fraction or a count"),
        ({"compressor": "onebit", "ef": "strawberry"}, "'vanilla' or None"),
        ({"compressor": "randomk", "k": 8, "seed": -1}, "whole number"),
        ({"compressor": "dithering", "k": 4, "normalize": "l1"}, "'max' or 'l2'"),
    ]
    for params, text in mistakes:
        with raises(ValueError, text):
            bps.DistributedOptimizer(sgd(Dictated()), compression_params=params)
    with raises(ValueError, "in compression_params"):
        bps.DistributedOptimizer(sgd(Dictated()), compression="onebit")  # type: ignore[arg-type]
    with raises(
        ValueError if RANK == 1 else bpsr.Error, "Compression.fp16" if RANK == 1 else "refused"
    ):
        bps.allreduce(torch.ones(2), compression="fp16" if RANK == 1 else bps.Compression.fp16)
    bps.DistributedOptimizer(sgd(model := Dictated()), compression_params="none")
    backward(model([each[RANK] for each in gradients_at(0)]))
    close(model.tensors[0].grad, gradients_at(0)[0].mean(0))


def check_bytepss_onebit_is_a_majority_vote() -> None:
    model = Dictated()
    params = {"compressor": "onebit"}
    bps.DistributedOptimizer(sgd(model, momentum=0), compression_params=params)
    backward(model([each[RANK] for each in gradients_at(0)]))
    same(model.tensors[0].grad, torch.where(gradients_at(0)[0].sign().sum(0) < 0, -1.0, 1.0))
