"""The tags by which ranks find out that their tensors' shapes, or orders in memory, differ."""

import zlib
from collections.abc import Sequence


def shape_tag(shape: Sequence[int]) -> int:
    """For row-major memory. It makes equal counts in different shapes a mismatch."""
    sizes = [size for size in shape if size != 1]
    return 0 if len(sizes) < 2 else 1 + zlib.crc32(repr(sizes).encode())


def layout_tag(shape: Sequence[int], order: Sequence[int]) -> int:
    """order lists the dimensions from outermost to innermost. Row-major memory gives 0."""
    dimensions = [(i, shape[i]) for i in order if shape[i] > 1]
    if 0 in shape or dimensions == sorted(dimensions):
        return 0
    return 1 + zlib.crc32(repr(dimensions).encode())
