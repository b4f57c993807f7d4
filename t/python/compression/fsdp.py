"""Usage: torchrun ... fsdp.py FOLDER, with BPSR_COMPRESSION=bf16

Rounding to bfloat16 is easy to work out here, and shows in the bits of whatever it touches.
"""

import bpsr.torch  # noqa: F401
import torch
import torch.distributed as dist
from rank_checks import RANK, SIZE, run_checks, values
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

SHAPE = (256, 256)
EVERYONES = torch.stack([values(SHAPE, rank) for rank in range(SIZE)])


class Dictated(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(SHAPE))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def gradient_of(model):
    model(EVERYONES[RANK]).backward()
    return model.weight.grad.full_tensor()


def assert_compressed(actual, terms):
    """A rank's own term and the sum may or may not be rounded, since they needn't travel."""
    exact = terms.sum(0)
    assert ((actual - exact).abs() <= 2**-7 * terms.abs().sum(0)).all()
    assert (actual - exact).norm() > 2**-12 * exact.norm()


def sharded(shape=(SIZE,), names=None):
    return fully_shard(Dictated(), mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))


def check_gradients_are_compressed():
    assert_compressed(gradient_of(sharded()), EVERYONES / SIZE)


def check_so_are_those_with_another_divisor():
    model = sharded()
    model.set_gradient_divide_factor(3.0)
    assert_compressed(gradient_of(model), EVERYONES / 3)


def check_so_is_the_all_reduce_of_hybrid_sharding():
    gradient = gradient_of(sharded((SIZE, 1), ("replicate", "shard")))
    if hasattr(_fsdp_collectives, "DefaultAllReduce"):
        assert_compressed(gradient, EVERYONES / SIZE)
    else:
        assert_close(gradient, EVERYONES.mean(0))


def check_weights_and_the_scripts_own_sums_are_exact_even_within_fsdps_hooks():
    sums = []

    def add_up(_):
        whole, block = EVERYONES[RANK].clone(), torch.empty(SHAPE).chunk(SIZE)[0]
        dist.reduce_scatter(block, list(whole.chunk(SIZE)))
        dist.all_reduce(whole)
        sums.append((whole, block))

    model = sharded()
    model.weight.register_post_accumulate_grad_hook(add_up)
    model.set_all_reduce_hook(add_up)
    model.weight.to_local().detach().copy_(EVERYONES[0].chunk(SIZE)[RANK])
    assert_close(model(torch.ones(SHAPE)), EVERYONES[0].sum(), rtol=0, atol=0)
    gradient_of(model)
    add_up(None)
    total = EVERYONES.sum(0)
    assert_close(sums, [(total, total.chunk(SIZE)[RANK])] * 3, rtol=0, atol=0)


def check_tensor_parallelisms_activations_are_exact():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))

    mesh = init_device_mesh("cpu", (1, SIZE), mesh_dim_names=("data", "tensor"))
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "1": RowwiseParallel(output_layouts=Shard(0)),
    }
    model = fully_shard(parallelize_module(network(), mesh["tensor"], plan), mesh=mesh["data"])
    x = EVERYONES[0].chunk(SIZE)[RANK].clone().requires_grad_()
    results = []
    for each in (model, network()):
        y = each(x) + 0
        results.append((y, *torch.autograd.grad(y.square().sum(), x)))
    assert_close(*results)


run_checks(globals(), "bpsr")
