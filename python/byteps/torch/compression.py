"""Narrower types for tensors on their way."""

from bpsr.torch.training.compression import Compression, Compressor

__all__ = ["Compression", "Compressor"]
