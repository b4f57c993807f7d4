"""One of two ranks on different machines. Its arguments are their addresses and its rank."""

import datetime
import os
import sys

import bpsr.torch  # noqa: F401
import torch
import torch.distributed as dist

PATIENCE = datetime.timedelta(seconds=60)
addresses, rank = sys.argv[1:3], int(sys.argv[3])


def store_on(host):
    # As where /etc/hosts maps a machine's own name to loopback.
    name = "localhost" if rank == host else addresses[host]
    return dist.TCPStore(name, 29500 + host, 2, rank == host, PATIENCE)


for store in (store_on(0), store_on(1), dist.FileStore(os.path.abspath("store"))):
    dist.init_process_group("bpsr", store=store, rank=rank, world_size=2, timeout=PATIENCE)
    tensor = torch.ones(1000)
    dist.all_reduce(tensor)
    info = dist.group.WORLD.job.info()
    assert (tensor.sum(), info.machines, info.operation_bytes) == (2000, 2, 4000)
    dist.destroy_process_group()
