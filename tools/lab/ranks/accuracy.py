"""All the ranks of one seed of codec-accuracy, each a machine of a real job, in one process.

Ranks that get the same bits have the same weights. So this checks the bits in every step and keeps
one copy of the network, in NumPy, which is much cheaper than four of DDP's.
"""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import bpsr
import numpy as np
from numpy.typing import NDArray

from lab.processes import free_port
from lab.ranks import images
from lab.ranks.images import BATCH, LEARNING_RATE, MOMENTUM, STEPS, WIDTHS, Bytes
from lab.scenarios.compression import MOMENTUM_FIRST, WORKERS

Floats = NDArray[np.float32]


class Network:
    """Laid out and drawn as torch's Linear layers are, with ReLU between them."""

    def __init__(self, generator: np.random.Generator) -> None:
        self.parameters: list[Floats] = [
            (generator.uniform(-1, 1, shape) / math.sqrt(inputs)).astype(np.float32)
            for inputs, outputs in itertools.pairwise(WIDTHS)
            for shape in ((outputs, inputs), (outputs,))
        ]
        self.gradients = [np.empty((WORKERS, *p.shape), np.float32) for p in self.parameters]
        """Each has a row for each rank."""

    def forward(self, pixels: Bytes) -> list[Floats]:
        """Each layer's input, and then the logits."""
        values: list[Floats] = [pixels / np.float32(255)]
        for weight, bias in zip(self.parameters[::2], self.parameters[1::2], strict=True):
            inputs = values[-1] if len(values) == 1 else np.maximum(values[-1], 0, out=values[-1])
            values.append(inputs @ weight.T + bias)
        return values

    def backward(self, pixels: Bytes, labels: Bytes) -> None:
        """Finds each rank's gradients of the mean cross-entropy of its own BATCH images."""
        *inputs, logits = self.forward(pixels)
        slopes = np.exp(logits - logits.max(axis=1, keepdims=True))
        slopes /= slopes.sum(axis=1, keepdims=True)
        slopes[np.arange(len(labels)), labels] -= 1
        slopes /= BATCH
        for layer in reversed(range(len(inputs))):
            by_rank = slopes.reshape(WORKERS, BATCH, -1)
            own_inputs = inputs[layer].reshape(WORKERS, BATCH, -1)
            np.matmul(by_rank.transpose(0, 2, 1), own_inputs, out=self.gradients[2 * layer])
            by_rank.sum(axis=1, out=self.gradients[2 * layer + 1])
            if layer > 0:
                slopes = slopes @ self.parameters[2 * layer] * (inputs[layer] > 0)


def average(jobs: Sequence[bpsr.Job], gradients: Sequence[Floats], run: str, rate: float) -> None:
    is_first = run.endswith(MOMENTUM_FIRST)
    handles = [
        bpsr.push_pull_async(
            own,
            name=f"{run}: parameter {number}",
            out=own,
            group=job.world,
            compression=run.removesuffix(MOMENTUM_FIRST),
            momentum=MOMENTUM if is_first else 0,
            learning_rate=rate if is_first else 0,
        )
        for number, gradient in enumerate(gradients)
        for job, own in zip(jobs, gradient, strict=True)
    ]
    for handle in handles:
        handle.wait()
    if not all((each[1:].view(np.int32) == each[0].view(np.int32)).all() for each in gradients):
        sys.exit(f"with {run}, the ranks got different bits")


def train(jobs: Sequence[bpsr.Job], run: str, seed: int, pixels: Bytes, labels: Bytes) -> Network:
    """SGD with Nesterov's momentum and cosine decay, given to bpsr as the bindings give them."""
    generator = np.random.default_rng(seed)
    network = Network(generator)
    velocities = [np.zeros_like(parameter) for parameter in network.parameters]
    for step in range(STEPS):
        rate = LEARNING_RATE * (1 + math.cos(math.pi * step / STEPS)) / 2
        places = generator.integers(len(labels) // WORKERS, size=(WORKERS, BATCH))
        chosen = (places * WORKERS + np.arange(WORKERS)[:, None]).ravel()
        network.backward(pixels[chosen], labels[chosen])
        average(jobs, network.gradients, run, rate)
        for number, (mean, *_) in enumerate(network.gradients):
            if not run.endswith(MOMENTUM_FIRST):
                velocities[number] *= MOMENTUM
                velocities[number] += mean
                mean += MOMENTUM * velocities[number]
            mean *= rate
            network.parameters[number] -= mean
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description="A process of tools/benchmark.")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--seed", type=int, required=True)
    arguments = parser.parse_args()
    address = f"127.0.0.1:{free_port()}"

    def join(rank: int) -> bpsr.Job:
        machine = {"DMLC_WORKER_ID": rank}
        return bpsr.Job(rank=rank, size=WORKERS, address=address, settings=machine)

    examples, (pixels, labels) = images.read("train"), images.read("t10k")
    percents = {}
    with ThreadPoolExecutor(WORKERS) as pool:
        jobs = list(pool.map(join, range(WORKERS)))
        if jobs[0].info().machines != WORKERS:
            sys.exit("ranks share a machine, so they would be summed before they were compressed")
        for run in arguments.runs:
            logits = train(jobs, run, arguments.seed, *examples).forward(pixels)[-1]
            percents[run] = 100 * float(np.mean(logits.argmax(axis=1) == labels))
            print(f"{run}: {percents[run]:.2f}%", file=sys.stderr, flush=True)
        list(pool.map(bpsr.Job.shutdown, jobs))
    print(json.dumps(percents))


if __name__ == "__main__":
    main()
