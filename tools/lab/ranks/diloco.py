"""A rank of diloco and diloco-far: trains the transformer of examples/torch_diloco.py."""

import argparse
import json
import time
from pathlib import Path

import bpsr.torch
import torch
import torch.distributed as dist
import torch_diloco as example
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lab.scenario import GLOO
from lab.scenarios.diloco import DILOCO

STEPS_PER_POINT = 100


def main() -> None:
    parser = argparse.ArgumentParser(description="A rank of tools/benchmark.")
    parser.add_argument("method")
    parser.add_argument("text", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--stop", type=int, default=example.STEPS, help="before the schedule ends")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo" if arguments.method == GLOO else "bpsr")
    torch.manual_seed(arguments.seed)
    text, model = example.Text(arguments.text), example.Transformer()
    generator = torch.Generator().manual_seed(100 * arguments.seed + dist.get_rank())
    optimizer = example.adamw(model)
    diloco = bpsr.torch.DiLoCo(model, optimizer) if arguments.method == DILOCO else None
    trained = model if diloco else DistributedDataParallel(model, gradient_as_bucket_view=True)

    points, start = [], time.monotonic()
    for step in range(1, arguments.stop + 1):
        example.learn(trained, optimizer, text.draw(generator), step - 1, example.STEPS)
        if diloco and step == arguments.stop:
            diloco.finish()
        if step % STEPS_PER_POINT == 0:
            weights = diloco.global_weights().values() if diloco else model.parameters()
            points.append((step, time.monotonic() - start, parameters_to_vector(weights).detach()))
    waited = torch.tensor(diloco.waited_seconds if diloco else 0.0)
    dist.all_reduce(waited, dist.ReduceOp.MAX)
    rank = dist.get_rank()
    dist.destroy_process_group()

    # Afterwards, so that it takes none of the training's time.
    curve = []
    for step, seconds, vector in points if rank == 0 else ():
        vector_to_parameters(vector, model.parameters())
        curve.append({"step": step, "seconds": seconds, "loss": text.validate(model)})
    print(json.dumps({"torch": torch.__version__, "waited": waited.item(), "curve": curve}))


if __name__ == "__main__":
    main()
