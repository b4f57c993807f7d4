"""BytePS's calls for MXNet, on bpsr."""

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
from bpsr.mxnet.collectives import broadcast_parameters, byteps_declare_tensor, byteps_push_pull
from bpsr.mxnet.compression import Compression
from bpsr.mxnet.optimizer import DistributedOptimizer
from bpsr.mxnet.trainer import DistributedTrainer

from . import compression, ops

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "DistributedTrainer",
    "broadcast_parameters",
    "byteps_declare_tensor",
    "byteps_push_pull",
    "compression",
    "init",
    "local_rank",
    "local_size",
    "ops",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
]
