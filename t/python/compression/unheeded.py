"""Usage: torchrun ... unheeded.py WAY STEPS  Trains in a way that BPSR_COMPRESSION can't reach."""

import sys

import bpsr.torch
import torch
import torch.distributed as dist
from rank_checks import RANK, SIZE, values
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

way, steps = sys.argv[1], int(sys.argv[2])
width = 8 if way in ("small", "named") else 256
dist.init_process_group("bpsr")
model = layer = torch.nn.Linear(width, width, bias=False)
if way == "fsdp2":
    fully_shard(layer, mesh=init_device_mesh("cpu", (SIZE,)))
elif way == "fsdp1":
    model = FullyShardedDataParallel(layer, device_id=torch.device("cpu"))
else:
    with torch._dynamo.config.patch(optimize_ddp="python_reducer" if way == "python" else True):
        model = DistributedDataParallel(layer)
if way == "named":
    model.register_comm_hook("bf16", bpsr.torch.compression_hook)
for step in range(steps):
    model.zero_grad()
    model(values(width, step, RANK)).sum().backward()
    gradient = next(model.parameters()).grad
    gradient = gradient.to_local() if isinstance(gradient, DTensor) else gradient
    mean = sum(values(width, step, rank) for rank in range(SIZE)) / SIZE
    torch.testing.assert_close(gradient.view(-1, width)[-1], mean)
    # As tensor parallelism would.
    dist.all_reduce(torch.ones(width, width))
dist.destroy_process_group()
