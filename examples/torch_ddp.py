"""Trains a small model with DistributedDataParallel over bpsr.

torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py
"""

import bpsr.torch  # noqa: F401  (registers the backend)
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("bpsr")
rank = dist.get_rank()

torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

# Each rank draws its own data.
torch.manual_seed(1 + rank)
for step in range(101):
    points = torch.randn(32, 16)
    labels = (points.sum(dim=1) > 0).long()
    loss = nn.functional.cross_entropy(model(points), labels)
    optimizer.zero_grad()
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    if rank == 0 and step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
