"""A DistributedOptimizer for half-precision models with float32 master weights."""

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
from bpsr.torch._training.blocking import push_pull
from bpsr.torch._training.compression import Compression
from bpsr.torch._training.handles import declare, poll, push_pull_async_inplace, synchronize
from bpsr.torch._training.master_weights import DistributedOptimizer
from bpsr.torch._training.state import broadcast_optimizer_state, broadcast_parameters

byteps_push_pull = push_pull_async_inplace

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "declare",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async_inplace",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
    "synchronize",
]
