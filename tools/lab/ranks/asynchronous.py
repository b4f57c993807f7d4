"""A rank of the straggler scenario: trains at an even pace, and then beside a slow rank."""

import json
import statistics
import time
from typing import Any

import byteps.torch as bps
import torch

from lab.ranks import fashion, steps
from lab.ranks.images import LEARNING_RATE, MOMENTUM
from lab.scenarios.asynchronous import SLOW_RANK, SLOWDOWN, WORKERS

# A rank sleeps until this has passed, as if an accelerator were working. Otherwise the ranks would
# compete for the processors, and gain those that the slow one leaves.
COMPUTE_SECONDS = 0.02
# Since the ranks' steps are added and not averaged.
RATE = LEARNING_RATE / WORKERS
SHORT_RUN = 150


class Training:
    def __init__(self, images: fashion.Images, asynchronous: bool | None = None) -> None:
        self._images = images
        self._generator = torch.Generator().manual_seed(bps.rank())
        self.model = fashion.network(seed=1)
        sgd = torch.optim.SGD(self.model.parameters(), lr=RATE, momentum=MOMENTUM)
        self.optimizer: Any = bps.DistributedOptimizer(sgd, asynchronous=asynchronous)

    def _step(self, compute_seconds: float) -> None:
        end = time.perf_counter() + compute_seconds
        self.optimizer.zero_grad()
        loss = steps.loss_of(self.model, self._images.draw(self._generator))
        time.sleep(max(0, end - time.perf_counter()))
        torch.autograd.backward(loss)
        self.optimizer.step()

    def run(self, warm_up: int, count: int, delay_seconds: float = 0) -> list[float]:
        """Gives each rank's mean time for a step."""
        for _ in range(warm_up):
            self._step(COMPUTE_SECONDS)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, count)
        bps.barrier()
        start = time.perf_counter()
        for _ in range(count):
            self._step(COMPUTE_SECONDS + delay_seconds)
            schedule.step()
        seconds: list[float] = bps.allgather_object((time.perf_counter() - start) / count)
        return seconds


def main() -> None:
    arguments = steps.parse_arguments()
    torch.set_num_threads(1)
    bps.init()
    images = fashion.Images("train", bps.rank(), bps.size())
    warm_up, slowdown = arguments.warm_up, SLOWDOWN if bps.rank() == SLOW_RANK else 1
    seconds = {"even": Training(images).run(warm_up, SHORT_RUN)}
    delay = (slowdown - 1) * statistics.mean(seconds["even"])
    lockstep = Training(images, asynchronous=False)
    seconds["synchronous"] = lockstep.run(warm_up, SHORT_RUN // SLOWDOWN, delay)
    training = Training(images)
    seconds["asynchronous"] = training.run(warm_up, -(-arguments.iterations // slowdown), delay)
    training.optimizer.pull_weights()
    weights = torch.nn.utils.parameters_to_vector(training.model.parameters()).detach()
    is_same = all(bps.allgather_object(torch.equal(weights, bps.broadcast(weights, 0))))
    if bps.rank() == 0:
        test = fashion.Images("t10k")
        accuracy = 100 * test.count_right(training.model) / len(test)
        print(json.dumps({"step_seconds": seconds, "accuracy": accuracy, "is_same": is_same}))


if __name__ == "__main__":
    main()
