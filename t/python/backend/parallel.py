"""Compiled DDP, and FSDP2 with tensor parallelism, on 4 ranks against Gloo on the same seed."""

import torch
import torch._dynamo
import torch.distributed as dist
from harness import PATIENCE, against_gloo, run_together
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

SIZE, STEPS, WIDTH, BLOCKS = 4, 3, 384, 2
GRADIENT_BYTES = 4 * BLOCKS * 2 * 2 * WIDTH * WIDTH


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(BLOCKS)))


def train(model, part=0, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        batch = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(batch.chunk(parts)[part]).square().mean().backward()
        optimizer.step()
    weights = [each.detach() for each in model.parameters()]
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in weights]


def compare(ours, gloo, run, at_least, graphs=0):
    """With one process too. Dynamo must have compiled so many graphs, and not fallen back."""

    def counted(group):
        torch._dynamo.reset()
        counters.clear()
        weights = run(group)
        assert counters["stats"]["unique_graphs"] >= graphs
        return weights

    assert_close(against_gloo(ours, gloo, counted, at_least), train(network()))


def replicated(model, group):
    # Several buckets, at which Dynamo splits the graph.
    return DistributedDataParallel(model, process_group=group, bucket_cap_mb=1)


def check_compile_around_ddp(ours, gloo):
    def run(group):
        model = torch.compile(replicated(network(), group), backend="aot_eager")
        return train(model, dist.get_rank(), SIZE)

    compare(ours, gloo, run, STEPS * GRADIENT_BYTES, graphs=1)


def check_ddp_around_compile(ours, gloo):
    def run(group):
        model = replicated(torch.compile(network(), backend="aot_eager"), group)
        return train(model, dist.get_rank(), SIZE)

    compare(ours, gloo, run, STEPS * GRADIENT_BYTES, graphs=1)


def mesh_like(group):
    table = torch.arange(SIZE).view(2, 2)
    options = {"backend": dist.get_backend(group), "timeout": PATIENCE}
    groups = [dist.new_subgroups_by_enumeration(t.tolist(), **options)[0] for t in (table.T, table)]
    return DeviceMesh.from_group(groups, "cpu", table, mesh_dim_names=("data", "tensor"))


def train_in_two_dimensions(group, *, splits_rows=False, compiles=False):
    """splits_rows is sequence parallelism, which gathers and reduce-scatters the activations."""
    mesh, model = mesh_like(group), network()
    rows = Shard(0) if splits_rows else None
    for block in model:
        plan = {
            "up": ColwiseParallel(input_layouts=rows),
            "down": RowwiseParallel(output_layouts=rows),
        }
        parallelize_module(block, mesh["tensor"], plan)
        if compiles:
            block.compile(backend="aot_eager")
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    if not splits_rows:
        return train(model, mesh["data"].get_local_rank(), 2)
    # Each rank's loss is the mean of half as many rows.
    model.register_forward_hook(lambda _, __, output: output * 0.5**0.5)
    return train(model, dist.get_rank(), SIZE)


def check_fsdp2_with_tensor_parallelism(ours, gloo):
    compare(ours, gloo, train_in_two_dimensions, STEPS * GRADIENT_BYTES // 2)


def check_compiled_fsdp2_with_tensor_and_sequence_parallelism(ours, gloo):
    def run(group):
        return train_in_two_dimensions(group, splits_rows=True, compiles=True)

    compare(ours, gloo, run, STEPS * GRADIENT_BYTES // 2, graphs=1)


run_together(globals(), SIZE)
