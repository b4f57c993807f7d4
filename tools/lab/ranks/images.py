"""Fashion-MNIST's files, and the sizes of the training that the benchmarks do on it."""

import gzip
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.
WIDTHS = (28 * 28, 512, 256, 10)
BATCH = 64
"""Of each rank."""
STEPS = 1500
LEARNING_RATE, MOMENTUM = 0.05, 0.9

Part = Literal["train", "t10k"]
Bytes = NDArray[np.uint8]


def _read(name: str, header_bytes: int) -> Bytes:
    data = bytearray(gzip.decompress((FOLDER / name).read_bytes()))
    return np.frombuffer(data, np.uint8, offset=header_bytes)


def read(part: Part) -> tuple[Bytes, Bytes]:
    """A row of pixels for each image, and the labels."""
    pixels = _read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, WIDTHS[0])
    return pixels, _read(f"{part}-labels-idx1-ubyte.gz", 8)
