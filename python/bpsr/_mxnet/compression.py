"""Narrower types for tensors on their way."""

import numpy as np

from .._frameworks.casts import Cast, Compressor, Unchanged


class Compression:
    """fp16 casts floating-point tensors, and leaves others alone."""

    __module__ = "byteps.mxnet.compression"

    none: Compressor = Unchanged()
    fp16: Compressor = Cast(
        np.float16,
        lambda dtype: np.dtype(dtype).kind == "f",
        lambda tensor, dtype: tensor.astype(dtype, copy=False),
    )
