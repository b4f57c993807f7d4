"""A whole job of diloco-kills."""

import argparse
import json
from functools import partial
from pathlib import Path

import bpsr
import bpsr.torch
import torch
import torch_diloco as example

from lab.ranks import victims


def work(text: example.Text, machine: int, pipe: int) -> None:
    torch.manual_seed(1)
    model = example.Transformer()
    optimizer = example.adamw(model)
    bpsr.init()
    diloco = bpsr.torch.DiLoCo(model, optimizer)
    generator = torch.Generator().manual_seed(victims.WORKERS * diloco.steps + machine)
    for step in range(diloco.steps, example.STEPS):
        example.learn(model, optimizer, text.draw(generator), step, example.STEPS)
        victims.tell(pipe, step + 1)
    diloco.finish()
    victims.tell(pipe, example.STEPS, victims.checksum(model), text.validate(model))
    bpsr.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description="A job of tools/benchmark.")
    parser.add_argument("build", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--kills", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    job = victims.Job(arguments.build, partial(work, example.Text(arguments.text)))
    print(json.dumps(job.run(arguments.kills, example.STEPS)))


if __name__ == "__main__":
    main()
