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
from bpsr._mxnet.collectives import broadcast_parameters, byteps_declare_tensor, byteps_push_pull
from bpsr._mxnet.compression import Compression
from bpsr._mxnet.optimizer import DistributedOptimizer
from bpsr._mxnet.trainer import DistributedTrainer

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
