"""What the ranks of the training scenarios share."""

import argparse
import dataclasses
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass

import bpsr
import torch

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Run:
    """One model's training, as one rank saw it. The bytes are those of all its steps."""

    seconds: list[float]
    first_loss: float
    last_loss: float
    gradient_bytes: int
    moved_bytes: int


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="A rank of tools/benchmark.")
    parser.add_argument("--iterations", type=int, required=True)
    parser.add_argument("--warm-up", type=int, required=True)
    return parser.parse_args()


def loss_of(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    inputs, labels = batch
    return torch.nn.functional.cross_entropy(model(inputs), labels)


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    torch.autograd.backward(loss)
    optimizer.step()
    return loss.item()


def train(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    arguments: argparse.Namespace,
) -> Run:
    """Times each step from the end of the one before, so that work that overlaps counts once."""
    bytes_before = bpsr.info().operation_bytes
    # One more, since DDP makes its buckets anew and CrossBarrier has nothing to overlap at first.
    untimed = arguments.warm_up + 1
    losses, ends = [], []
    for _ in range(untimed + arguments.iterations):
        losses.append(step(model, optimizer, batch))
        ends.append(time.perf_counter())
    # The forward pass also waits for CrossBarrier's last updates.
    with torch.no_grad():
        last_loss = loss_of(model, batch).item()
    return Run(
        seconds=[ends[i] - ends[i - 1] for i in range(untimed, len(ends))],
        first_loss=losses[0],
        last_loss=last_loss,
        gradient_bytes=len(ends) * sum(parameter.nbytes for parameter in model.parameters()),
        moved_bytes=bpsr.info().operation_bytes - bytes_before,
    )


def report(runs: Mapping[str, Run], **more: float) -> None:
    document = {
        "torch": torch.__version__,
        "info": dataclasses.asdict(bpsr.info()),
        "runs": {name: dataclasses.asdict(run) for name, run in runs.items()},
    }
    print(json.dumps({**document, **more}))
