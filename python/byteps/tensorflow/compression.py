"""BytePS's path to Compression."""

from bpsr.tensorflow.compression import Compression

__all__ = ["Compression"]
