"""bpsr for PyTorch. Importing this registers the torch.distributed backend "bpsr"."""

import torch.distributed

from . import _checkpoints, _loss_scale, _momentum
from ._backend import register
from ._diloco.diloco import DiLoCo

__all__ = ["DiLoCo", "register"]

register()
_checkpoints.extend_optimizers()
_loss_scale.watch_scalers()
_momentum.watch_optimizers()

if torch.distributed.is_available():
    from ._backend._hook import CompressionState, compression_hook

    __all__ += ["CompressionState", "compression_hook"]
