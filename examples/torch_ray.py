"""Trains a small model with Ray Train over bpsr.

pip install 'ray[train]'
python examples/torch_ray.py
"""

import ray
import torch
import torch.distributed as dist
from ray.train import ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device, prepare_model
from torch import nn


def train() -> None:
    torch.manual_seed(0)
    model = prepare_model(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    # Each rank draws its own data.
    torch.manual_seed(1 + dist.get_rank())
    for step in range(21):
        points = torch.randn(32, 16).to(get_device())
        loss = nn.functional.cross_entropy(model(points), (points.sum(dim=1) > 0).long())
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if dist.get_rank() == 0 and step % 5 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


ray.init(include_dashboard=False)
# Each worker's torch finds the backend by its name, among the installed packages.
TorchTrainer(
    train,
    torch_config=TorchConfig(backend="bpsr"),
    scaling_config=ScalingConfig(num_workers=2),
).fit()
