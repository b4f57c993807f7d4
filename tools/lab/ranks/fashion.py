"""Fashion-MNIST in PyTorch, and the 784-512-256-10 network that the benchmarks train on it."""

import itertools

import torch
from torch import nn

from lab.ranks import images
from lab.ranks.steps import Batch

BATCH, STEPS = images.BATCH, images.STEPS


class Images:
    """One rank's share of the training set, or of the test set."""

    def __init__(self, part: images.Part, rank: int = 0, size: int = 1) -> None:
        pixels, labels = map(torch.from_numpy, images.read(part))
        self._pixels, self._labels = pixels[rank::size].clone(), labels[rank::size].long()

    def __len__(self) -> int:
        return len(self._labels)

    def draw(self, generator: torch.Generator) -> Batch:
        chosen = torch.randint(len(self), (BATCH,), generator=generator)
        return self._pixels[chosen] / 255, self._labels[chosen]

    def count_right(self, model: nn.Module) -> int:
        with torch.no_grad():
            return int((model(self._pixels / 255).argmax(dim=1) == self._labels).sum())


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    first, second, last = itertools.starmap(nn.Linear, itertools.pairwise(images.WIDTHS))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)
