"""Narrower types for tensors on their way."""

from bpsr.torch._training.compression import Compression, Compressor

__all__ = ["Compression", "Compressor"]
