"""BytePS's path to the calls on single arrays."""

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
from bpsr._mxnet.collectives import byteps_declare_tensor, byteps_push_pull

__all__ = [
    "byteps_declare_tensor",
    "byteps_push_pull",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
]
