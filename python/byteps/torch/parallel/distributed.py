"""Data parallelism by wrapping the model."""

from bpsr.torch._training.parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
