"""BytePS's path to Compression."""

from bpsr._tensorflow.compression import Compression

__all__ = ["Compression"]
