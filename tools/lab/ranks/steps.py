"""What the ranks of the training scenarios share."""

import argparse
import dataclasses
import json
import time
from collections.abc import Mapping, Sequence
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


class Training:
    """Times one model's steps. Work that a step leaves running counts in the next."""

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch
    ) -> None:
        self._model, self._optimizer, self._batch = model, optimizer, batch
        self._seconds: list[float] = []
        self._losses: list[float] = []
        self._moved_bytes = 0

    def step(self) -> None:
        bytes_before, start = bpsr.info().operation_bytes, time.perf_counter()
        self._losses.append(step(self._model, self._optimizer, self._batch))
        self._seconds.append(time.perf_counter() - start)
        self._moved_bytes += bpsr.info().operation_bytes - bytes_before

    def finish(self, timed: int) -> Run:
        bytes_before = bpsr.info().operation_bytes
        # The forward pass also waits for CrossBarrier's last updates.
        with torch.no_grad():
            last_loss = loss_of(self._model, self._batch).item()
        model_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        return Run(
            seconds=self._seconds[-timed:],
            first_loss=self._losses[0],
            last_loss=last_loss,
            gradient_bytes=len(self._losses) * model_bytes,
            moved_bytes=self._moved_bytes + bpsr.info().operation_bytes - bytes_before,
        )


def train_in_turn(trainings: Sequence[Training], arguments: argparse.Namespace) -> list[Run]:
    """A step of each in turn, so that none gets a warmer heap or a quieter machine."""
    # One more, since DDP makes its buckets anew and CrossBarrier has nothing to overlap at first.
    for _ in range(arguments.warm_up + 1 + arguments.iterations):
        for training in trainings:
            training.step()
    return [training.finish(arguments.iterations) for training in trainings]


def train(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    arguments: argparse.Namespace,
) -> Run:
    """Back to back, for steps that overlap one another."""
    bytes_before = bpsr.info().operation_bytes
    (run,) = train_in_turn([Training(model, optimizer, batch)], arguments)
    # Such operations may also finish between two steps.
    return dataclasses.replace(run, moved_bytes=bpsr.info().operation_bytes - bytes_before)


def report(runs: Mapping[str, Run], **more: float) -> None:
    document = {
        "torch": torch.__version__,
        "info": dataclasses.asdict(bpsr.info()),
        "runs": {name: dataclasses.asdict(run) for name, run in runs.items()},
    }
    print(json.dumps({**document, **more}))
