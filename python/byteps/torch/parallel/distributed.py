"""Data parallelism by wrapping the model."""

from bpsr.torch.training.parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
