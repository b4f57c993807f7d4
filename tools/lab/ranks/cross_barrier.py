"""A rank of the cross-barrier scenario: trains the same model with each of the two optimizers."""

import statistics
import time
from collections.abc import Callable

import byteps.torch as bps
import torch
from byteps.torch.cross_barrier import CrossBarrier

from lab.ranks import steps

LAYERS, WIDTH = 12, 768
FIRST_BATCH = 128
FITTING_ROUNDS = 3
SAMPLES = 3


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    for _ in range(LAYERS):
        layer = torch.nn.Linear(WIDTH, WIDTH)
        # The default would fade the signal out, and the loss would then show no wrong update.
        torch.nn.init.kaiming_normal_(layer.weight)
        model.extend([torch.nn.ReLU(), layer])
    return model


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01)


def make_batch(size: int) -> steps.Batch:
    torch.manual_seed(1 + bps.rank())
    return torch.randn(size, WIDTH), torch.randint(WIDTH, (size,))


def seconds_of(work: Callable[[], object]) -> float:
    """The same on every rank. They all work at once, so as to share the cores as in training."""
    samples = []
    for _ in range(SAMPLES):
        bps.barrier()
        start = time.perf_counter()
        work()
        bps.barrier()
        samples.append(time.perf_counter() - start)
    return float(bps.allreduce(torch.tensor(statistics.median(samples))))


def transfer_seconds() -> float:
    gradients = torch.zeros(sum(parameter.numel() for parameter in make_model().parameters()))
    return seconds_of(lambda: bps.allreduce_(gradients))


def compute_seconds(batch_size: int) -> float:
    model, batch = make_model(), make_batch(batch_size)
    optimizer = make_optimizer(model)
    return seconds_of(lambda: steps.step(model, optimizer, batch))


def fit_batch(seconds: float) -> tuple[int, float]:
    """A batch size whose step takes about that long to compute here, and how long it takes."""
    size, took = FIRST_BATCH, compute_seconds(FIRST_BATCH)
    for _ in range(FITTING_ROUNDS):
        if abs(took / seconds - 1) < 0.1:
            break
        size = max(1, round(size * seconds / took))
        took = compute_seconds(size)
    return size, took


def main() -> None:
    arguments = steps.parse_arguments()
    torch.set_num_threads(1)
    bps.init()
    transfer = transfer_seconds()
    size, compute = fit_batch(transfer)
    batch = make_batch(size)

    model = make_model()
    plain = bps.DistributedOptimizer(make_optimizer(model), model.named_parameters())
    runs = {"plain": steps.train(model, plain, batch, arguments)}

    model = make_model()
    crossing = CrossBarrier(model, make_optimizer(model), model.named_parameters())
    runs["CrossBarrier"] = steps.train(model, crossing, batch, arguments)

    steps.report(runs, batch=size, compute_seconds=compute, transfer_seconds=transfer)
    bps.shutdown()


if __name__ == "__main__":
    main()
