"""The tag by which ranks that use dense memory as it lies find out that their orders differ."""

import zlib
from collections.abc import Sequence


def layout_tag(shape: Sequence[int], order: Sequence[int]) -> int:
    """order lists the dimensions from outermost to innermost. Row-major memory gives 0."""
    dimensions = [(i, shape[i]) for i in order if shape[i] > 1]
    if 0 in shape or dimensions == sorted(dimensions):
        return 0
    return 1 + zlib.crc32(repr(dimensions).encode())
