"""A script that knows nothing of bpsr. Its first attempt fails, so that torchrun restarts it."""

import json
import os
import pathlib
import sys

import torch
import torch.distributed as dist
from torch.distributed import init_process_group

assert __name__ == "__main__" and sys.path[0] == os.path.dirname(os.path.realpath(__file__))
backends = []
for backend in (None, "gloo", "nccl", "cpu:gloo,cuda:nccl", "mpi"):
    if dist.is_initialized():
        dist.destroy_process_group()
    init_process_group(backend)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)
    backends += [dist.get_backend(), dist.get_backend(dist.new_group(backend="gloo"))]
tensor = torch.ones(1000)
dist.all_reduce(tensor)
report = {"arguments": sys.argv[1:], "backends": backends, "sum": tensor.sum().item()}
report["moved_bytes"] = dist.group.WORLD.job.info().operation_bytes
pathlib.Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(report))
