"""Run by torchrun. Sums until a file called stop exists, and notes each attempt that works."""

import os
import pathlib
import signal
import sys
import time

import bpsr.torch
import torch
import torch.distributed as dist


def values(rank, step):
    return torch.randint(1000, (50_000,), generator=torch.Generator().manual_seed(step * 8 + rank))


folder = pathlib.Path(sys.argv[1])
dist.init_process_group("bpsr")
rank, size = dist.get_rank(), dist.get_world_size()
stop, step = torch.zeros(1), 0
while not stop:
    total = values(rank, step)
    dist.all_reduce(total)
    assert torch.equal(total, sum(values(each, step) for each in range(size)))
    if step == 0:
        assert bpsr.info().machines == size
        nodes = [None] * size
        dist.all_gather_object(nodes, os.environ["NODE"])
        if rank == 0:
            with (folder / "attempts").open("a") as log:
                print(*sorted(nodes), "with", bpsr.info().servers, "server", file=log)
    step += 1
    time.sleep(0.1)
    if (folder / f"kill {os.environ['NODE']}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    stop[0] = (folder / "stop").exists()
    dist.all_reduce(stop)
dist.destroy_process_group()
