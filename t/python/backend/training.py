"""torch's own training tools on 4 ranks, each against Gloo on the same seed."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from harness import FOLDER, against_gloo, moved_bytes, run_together
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

SIZE = 4
STEPS = 4
WIDTH = 64
LAYERS = 4
GRADIENT_BYTES = 4 * LAYERS * (WIDTH + 1) * WIDTH
ALL_BYTES = STEPS * GRADIENT_BYTES
# About one layer.
BUCKET_MB = 0.01


class Network(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, x, skipped=()):
        for number, layer in enumerate(self.layers):
            x = x if number in skipped else x + layer(x).tanh()
        return x


def whole_batch(step):
    return torch.randn(SIZE * 3, WIDTH, generator=torch.Generator().manual_seed(step))


def own_batch(step):
    return whole_batch(step).chunk(SIZE)[dist.get_rank()]


def replicated(group, **options):
    # Each rank starts with other weights, which rank 0's must replace.
    model = Network(dist.get_rank())
    return DistributedDataParallel(model, process_group=group, bucket_cap_mb=BUCKET_MB, **options)


def train(model, optimizer=None, batch=own_batch, steps=STEPS, **arguments):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step), **arguments).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def assert_same_bits_on_all_ranks(weights, gloo):
    bits = torch.cat([weight.flatten() for weight in weights]).view(torch.int32)
    everyone = [torch.empty_like(bits) for _ in range(SIZE)]
    dist.all_gather(everyone, bits, gloo)
    assert all(torch.equal(bits, other) for other in everyone)


def compare(ours, gloo, run, at_least=ALL_BYTES, **tolerances):
    weights = against_gloo(ours, gloo, run, at_least, **tolerances)
    assert_same_bits_on_all_ranks(weights, gloo)
    return weights


def check_ddp_matches_one_process_on_the_whole_batch(ours, gloo):
    weights = compare(ours, gloo, lambda group: train(replicated(group)))
    assert_close(weights, train(Network(), batch=whole_batch), rtol=1e-6, atol=2e-7)


def check_ddp_with_unused_parameters(ours, gloo):
    def run(group):
        model = replicated(group, find_unused_parameters=True)
        return train(model, skipped=(0, 1 + dist.get_rank()))

    compare(ours, gloo, run)


def check_ddp_with_no_sync(ours, gloo):
    def run(group):
        model = replicated(group, gradient_as_bucket_view=True)
        for step in range(2 * STEPS):
            with contextlib.nullcontext() if step % 2 else model.no_sync():
                model(own_batch(step)).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    compare(ours, gloo, run)


def check_ddp_with_join(ours, gloo):
    def run(group):
        model = replicated(group, find_unused_parameters=True)
        with model.join():
            return train(model, steps=1 + dist.get_rank())

    compare(ours, gloo, run)


def check_ddp_with_a_static_graph(ours, gloo):
    compare(ours, gloo, lambda group: train(replicated(group, static_graph=True), skipped=(1,)))


def check_ddp_with_the_fp16_hook(ours, gloo):
    def run(group):
        model = replicated(group)
        model.register_comm_hook(group, default_hooks.fp16_compress_hook)
        return train(model)

    compare(ours, gloo, run, GRADIENT_BYTES + ALL_BYTES // 2, rtol=1e-3, atol=1e-4)


def check_ddp_with_the_built_in_hooks(ours, gloo):
    for kind in dist.BuiltinCommHookType.__members__.values():

        def run(group, kind=kind):
            model = replicated(group)
            model._register_builtin_comm_hook(kind)
            return train(model)

        compare(ours, gloo, run, GRADIENT_BYTES + ALL_BYTES // 2, rtol=1e-3, atol=1e-4)


def check_ddp_with_powersgd_and_several_buckets(ours, gloo):
    def run(group):
        model = replicated(group)
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)

        def hook(state, bucket):
            future = powerSGD_hook.powerSGD_hook(state, bucket)
            # Gloo would mix up the buckets' nested collectives, or deadlock.
            if group is gloo:
                future.wait()
            return future

        model.register_comm_hook(state, hook)
        weights = train(model, steps=10)
        assert len(state.p_memory_dict) >= 3
        return weights

    factor_bytes = 4 * LAYERS * 2 * 2 * WIDTH
    compare(ours, gloo, run, 3 * GRADIENT_BYTES + 8 * factor_bytes, rtol=1e-3, atol=1e-4)


def check_ddp_with_sparse_gradients(ours, gloo):
    def run(group):
        model = DistributedDataParallel(nn.Embedding(20, 8, sparse=True), process_group=group)
        return train(model, batch=lambda step: torch.arange(3) * dist.get_rank() + step)

    compare(ours, gloo, run, 4 * 20 * 8 + STEPS * 4 * 8)


def check_a_mismatch_raises_from_backward(ours, _):
    for add_hook in (
        lambda model: None,
        lambda model: model.register_comm_hook(ours, default_hooks.fp16_compress_hook),
        lambda model: model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS),
    ):
        model = DistributedDataParallel(Network(), process_group=ours)
        add_hook(model)
        loss = model(own_batch(0)).sum()
        with pytest.raises(RuntimeError, match="rank"):
            if dist.get_rank() == 1:
                dist.all_reduce(torch.ones(1), group=ours)
            else:
                loss.backward()


def check_zero_redundancy_optimizer(ours, gloo):
    def run(group):
        model = replicated(group)
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, group, lr=0.1, momentum=0.9
        )
        weights = train(model, optimizer)
        optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            assert len(optimizer.state_dict()["state"]) == 2 * LAYERS
        return weights

    compare(ours, gloo, run, 2 * ALL_BYTES)


def sharded(mesh, seed=0):
    model = Network(seed)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def whole(weights):
    return [weight.full_tensor().detach() for weight in weights]


def check_fsdp2(ours, gloo):
    weights = compare(
        ours, gloo, lambda group: whole(train(sharded(DeviceMesh.from_group(group, "cpu"))))
    )
    assert_close(weights, train(Network(), batch=whole_batch))


def check_fsdp2_on_a_mesh_of_two_dimensions(*_):
    before = moved_bytes()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_close(whole(train(sharded(mesh))), train(Network(), batch=whole_batch))
    assert moved_bytes() - before >= ALL_BYTES


def check_distributed_checkpoints(ours, gloo):
    def run(group):
        mesh, place = DeviceMesh.from_group(group, "cpu"), FOLDER / dist.get_backend(group)
        model = sharded(mesh)
        weights = whole(train(model))
        before = moved_bytes()
        checkpoint.save(model.state_dict(), checkpoint_id=place / "now", process_group=group)
        assert (moved_bytes() > before) == (group is ours)
        checkpoint.async_save(
            model.state_dict(), checkpoint_id=place / "later", process_group=group
        ).result()
        for name in ("now", "later"):
            state = sharded(mesh, seed=1).state_dict()
            checkpoint.load(state, checkpoint_id=place / name, process_group=group)
            assert_close(whole(state.values()), weights, rtol=0, atol=0)
        return weights

    compare(ours, gloo, run)


run_together(globals(), SIZE)
