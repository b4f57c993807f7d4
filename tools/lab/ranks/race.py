"""A rank of codec-race: trains the same network once for each way of averaging."""

import argparse
import json
import sys
import time
from typing import Any

import bpsr.torch
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from lab.ranks import fashion, images, steps
from lab.scenario import GLOO
from lab.scenarios.compression import POWER_SGD, POWER_SGD_RANK

SEED = 1
TEST_EVERY = 25


class Training:
    """method is GLOO, POWER_SGD or a compressor of bpsr's."""

    def __init__(self, method: str, train: fashion.Images, test: fashion.Images) -> None:
        self._train, self._test = train, test
        self._generator = torch.Generator().manual_seed(1000 * SEED + dist.get_rank())
        group: Any = dist.new_group(backend="gloo") if method in (GLOO, POWER_SGD) else None
        self._model = torch.nn.parallel.DistributedDataParallel(
            fashion.network(SEED), process_group=group, gradient_as_bucket_view=True
        )
        self._optimizer = torch.optim.SGD(
            self._model.parameters(),
            lr=images.LEARNING_RATE,
            momentum=images.MOMENTUM,
            nesterov=True,
        )
        self._schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self._optimizer, images.STEPS)
        self.seconds: list[float] = []
        if method == POWER_SGD:
            low_rank = powerSGD_hook.PowerSGDState(
                group, matrix_approximation_rank=POWER_SGD_RANK, start_powerSGD_iter=2
            )
            self._model.register_comm_hook(low_rank, powerSGD_hook.powerSGD_hook)
        elif method != GLOO:
            self._model.register_comm_hook(method, bpsr.torch.compression_hook)

    def step(self) -> None:
        start = time.perf_counter()
        steps.step(self._model, self._optimizer, self._train.draw(self._generator))
        self._schedule.step()
        self.seconds.append(time.perf_counter() - start)

    def accuracy(self) -> float:
        """In percent of all the test images. The ranks leave it together."""
        counts = torch.tensor([self._test.count_right(self._model.module), len(self._test)])
        dist.all_reduce(counts)
        return 100 * int(counts[0]) / int(counts[1])

    def is_same_on_all_ranks(self) -> bool:
        bits = torch.cat([p.detach().flatten() for p in self._model.parameters()]).view(torch.int32)
        own = int(bits.sum())
        extremes = torch.tensor([own, -own])
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        return bool(extremes.sum() == 0)


def run(training: Training, method: str, goal: float) -> dict[str, Any]:
    dist.barrier()
    while True:
        for _ in range(TEST_EVERY):
            training.step()
        accuracy, count = training.accuracy(), len(training.seconds)
        if accuracy >= goal or count >= images.STEPS:
            break
    print(f"{method}: {accuracy:.2f}% after {count} steps", file=sys.stderr, flush=True)
    return {
        "accuracy": accuracy,
        "is_same": training.is_same_on_all_ranks(),
        "steps": count,
        "seconds": training.seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="A rank of tools/benchmark.")
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--goal", type=float, required=True, help="the accuracy that ends a run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("bpsr")
    place = dist.get_rank(), dist.get_world_size()
    data = fashion.Images("train", *place), fashion.Images("t10k", *place)
    runs = {each: run(Training(each, *data), each, arguments.goal) for each in arguments.methods}
    print(json.dumps({"torch": torch.__version__, "runs": runs}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
