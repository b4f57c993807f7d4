"""BytePS's calls for TensorFlow, on bpsr."""

from bpsr import get_pushpull_speed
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
from bpsr._frameworks.reduce_ops import Adasum, Average, Max, Min, Product, Sum
from bpsr._tensorflow.blocks import allgather, alltoall
from bpsr._tensorflow.collectives import (
    broadcast,
    broadcast_global_variables,
    broadcast_variables,
    grouped_push_pull,
    push_pull,
)
from bpsr._tensorflow.compression import Compression
from bpsr._tensorflow.optimizer import DistributedOptimizer
from bpsr._tensorflow.sessions import BroadcastGlobalVariablesHook
from bpsr._tensorflow.states import CompressionState
from bpsr._tensorflow.tape import DistributedGradientTape

from . import compression, distribute

__all__ = [
    "Adasum",
    "Average",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "CompressionState",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "alltoall",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_variables",
    "compression",
    "distribute",
    "get_pushpull_speed",
    "grouped_push_pull",
    "init",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
]
