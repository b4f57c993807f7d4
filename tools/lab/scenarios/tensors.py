"""The work of the scenarios. Each function takes its size in bytes."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

from lab.work import ELEMENT_BYTES, KIB, Work

GRADIENTS = Path(__file__).with_name("gradients")
SMALL_TENSORS = 2000
LARGEST_SMALL_COUNT = 16 * KIB // ELEMENT_BYTES
SERIES_BYTES = 512 * KIB


def one_tensor(size: int, operation: str = "push-pull", blocks: int = 1) -> Work:
    return Work((size // ELEMENT_BYTES // blocks * blocks,), operation)


def series(size: int) -> Work:
    return Work((size // ELEMENT_BYTES,) * max(1, SERIES_BYTES // size), series=True)


def tensor_list(size: int, counts: Sequence[int]) -> Work:
    """The list as it is if size is its total, and otherwise shrunk or grown to about that."""
    elements, total = size // ELEMENT_BYTES, sum(counts)
    return Work(tuple(max(1, count * elements // total) for count in counts))


def gradient_counts(model: str) -> list[int]:
    lines = (GRADIENTS / f"{model}.txt").read_text().splitlines()
    shapes = [line.split()[0] for line in lines if not line.startswith("#")]
    return [math.prod(map(int, shape.split("x"))) for shape in shapes]


def small_counts(geometric: bool) -> list[int]:
    """Sizes from 4 B to 16 KiB, in equal steps or in equal ratios, and in a fixed disorder."""
    shares = [index / (SMALL_TENSORS - 1) for index in range(SMALL_TENSORS)]
    counts = [
        round(LARGEST_SMALL_COUNT**share if geometric else 1 + (LARGEST_SMALL_COUNT - 1) * share)
        for share in shares
    ]
    random.Random(0).shuffle(counts)
    return counts
