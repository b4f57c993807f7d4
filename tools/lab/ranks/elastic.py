"""A whole job of the scenario kills."""

import argparse
import json
from functools import partial
from pathlib import Path

import byteps.torch as bps
import torch
from bpsr.torch.elastic import TorchState, run

from lab.ranks import fashion, steps, victims

STEPS_PER_COMMIT = 10


def work(train: fashion.Images, test: fashion.Images, machine: int, pipe: int) -> None:
    model = fashion.network(seed=1 + machine)
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, fashion.STEPS)
    bps.init()
    optimizer = bps.DistributedOptimizer(sgd, model.named_parameters())

    @run
    def train_from(state: TorchState) -> None:
        while state.step < fashion.STEPS:
            generator = torch.Generator().manual_seed(victims.WORKERS * state.step + bps.rank())
            steps.step(model, optimizer, train.draw(generator))
            schedule.step()
            state.step += 1
            commits = state.step % STEPS_PER_COMMIT == 0
            victims.tell(pipe, state.step, victims.checksum(model) if commits else -1)
            if commits:
                state.commit()

    train_from(TorchState(model, optimizer, schedule=schedule, step=0))
    victims.tell(
        pipe, fashion.STEPS, victims.checksum(model), 100 * test.count_right(model) / len(test)
    )
    bps.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description="A job of tools/benchmark.")
    parser.add_argument("build", type=Path)
    parser.add_argument("--kills", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    images = fashion.Images("train"), fashion.Images("t10k")
    job = victims.Job(arguments.build, partial(work, *images))
    print(json.dumps(job.run(arguments.kills, fashion.STEPS)))


if __name__ == "__main__":
    main()
