"""Data parallelism by wrapping the model."""

from .distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
