"""Overlaps the gradients' travel with the next forward pass."""

from bpsr.torch._training.basics import (
    init,
    local_rank,
    local_size,
    rank,
    resume,
    shutdown,
    size,
    suspend,
)
from bpsr.torch._training.compression import Compression
from bpsr.torch._training.cross_barrier import CrossBarrier
from bpsr.torch._training.state import broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "Compression",
    "CrossBarrier",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
]
