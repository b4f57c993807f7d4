"""BytePS's operations on single tensors."""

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
from bpsr.torch._training.blocking import push_pull, push_pull_inplace
from bpsr.torch._training.compression import Compression
from bpsr.torch._training.handles import (
    byteps_torch_set_num_grads,
    declare,
    poll,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_group_sync_inplace,
    synchronize,
)

__all__ = [
    "Compression",
    "byteps_torch_set_num_grads",
    "declare",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_group_sync_inplace",
    "push_pull_inplace",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
    "synchronize",
]
