"""BytePS's path to Compression."""

from bpsr._mxnet.compression import Compression

__all__ = ["Compression"]
