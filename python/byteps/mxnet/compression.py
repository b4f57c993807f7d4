"""BytePS's path to Compression."""

from bpsr.mxnet.compression import Compression

__all__ = ["Compression"]
