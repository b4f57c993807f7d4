"""Trains a small model with DeepSpeed's ZeRO over bpsr.

pip install deepspeed
torchrun --standalone --nproc-per-node 2 examples/torch_deepspeed.py
"""

import argparse

import bpsr.torch  # noqa: F401  (registers the backend)
import deepspeed
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description="Trains with DeepSpeed on bpsr.")
parser.add_argument("--stage", type=int, choices=range(4), default=2, help="ZeRO's (2)")
options = parser.parse_args()

deepspeed.init_distributed("bpsr")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
zero = {"stage": options.stage, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.02),
    config={"train_micro_batch_size_per_gpu": 32, "zero_optimization": zero},
)

# Each rank draws its own data.
torch.manual_seed(1 + dist.get_rank())
for step in range(21):
    points = torch.randn(32, 16).to(engine.device)
    loss = nn.functional.cross_entropy(engine(points), (points.sum(dim=1) > 0).long())
    engine.backward(loss)
    engine.step()
    if dist.get_rank() == 0 and step % 5 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
