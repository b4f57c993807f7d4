"""A rank of the scenario losses: plain DDP, which knows nothing of what befalls its daemons."""

import argparse
import hashlib
import json
import sys
import time
from pathlib import Path

import bpsr.torch  # noqa: F401
import torch
import torch.distributed as dist

from lab.ranks import fashion, images, steps


def main() -> None:
    parser = argparse.ArgumentParser(description="A rank of tools/benchmark.")
    parser.add_argument("--steps", type=int, default=sys.maxsize)
    parser.add_argument("--until", type=Path, help="a file that ends the training once it exists")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("bpsr")
    model = torch.nn.parallel.DistributedDataParallel(fashion.network(seed=1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    torch.manual_seed(dist.get_rank())
    ends: list[float] = []
    is_over = torch.tensor([False])
    while len(ends) < arguments.steps and not is_over:
        batch = torch.randn(8, images.WIDTHS[0]), torch.randint(images.WIDTHS[-1], (8,))
        steps.step(model, optimizer, batch)
        is_over[0] = arguments.until is not None and arguments.until.exists()
        dist.broadcast(is_over, 0)
        ends.append(time.time())
        if len(ends) == 1:
            print("training", file=sys.stderr, flush=True)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    digest = hashlib.sha256(weights.numpy().data).hexdigest()
    print(json.dumps({"ends": ends, "weights": digest, "finite": bool(weights.isfinite().all())}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
