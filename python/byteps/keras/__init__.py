"""BytePS's calls for Keras 3, on bpsr."""

from bpsr._frameworks.basics import (
    init,
    local_rank,
    local_size,
    rank,
    resume,
    shutdown,
    size,
    suspend,
)
from bpsr._keras.calls import DistributedOptimizer, broadcast, load_model, push_pull
from bpsr._tensorflow.collectives import broadcast_global_variables
from bpsr._tensorflow.compression import Compression

from . import callbacks

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "init",
    "load_model",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
]
