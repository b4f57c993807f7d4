"""Overlaps the gradients' travel with the next forward pass."""

from bpsr.torch.training.basics import (
    init,
    local_rank,
    local_size,
    rank,
    resume,
    shutdown,
    size,
    suspend,
)
from bpsr.torch.training.compression import Compression
from bpsr.torch.training.cross_barrier import CrossBarrier
from bpsr.torch.training.state import broadcast_optimizer_state, broadcast_parameters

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
