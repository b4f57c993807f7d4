"""bpsr for PyTorch. Importing this registers the torch.distributed backend "bpsr"."""

import torch.distributed

from ._backend import register

__all__ = ["register"]

register()

if torch.distributed.is_available():
    from ._backend._hook import CompressionState, compression_hook

    __all__ += ["CompressionState", "compression_hook"]
