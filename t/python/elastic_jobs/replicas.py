"""Replicas of DiLoCo's in an elastic job."""

import os
import signal
import time

import bpsr
import torch
import torch.distributed as dist
from bpsr.torch import DiLoCo
from diloco.method import adamw, batch_of, flat, learn, model_of
from torch.nn.parallel import DistributedDataParallel

EVERY, DEATH_STEP, LAST_ROUNDS = 4, 9, 3


def train(tell, machine, every=EVERY, site=None):
    """Machine 0 dies. The rest go on until they have lost their server."""
    model = model_of(machine)
    if site is not None:
        dist.init_process_group("gloo", f"file://{site}", rank=machine % 2, world_size=2)
        model = DistributedDataParallel(model)
        time.sleep(machine % 2)
    optimizer = adamw(model)
    bpsr.init()
    diloco = DiLoCo(model, optimizer, every, delay=2)
    first, start = diloco.steps, flat(model.parameters())
    globals_by_step = {first: flat(diloco.global_weights().values()).numpy()}
    assert torch.equal(start, torch.from_numpy(globals_by_step[first]))
    sizes, rounds = [], 0
    while rounds < LAST_ROUNDS:
        if machine == 0 and diloco.steps == DEATH_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        learn(model, optimizer, batch_of(machine, diloco.steps))
        globals_by_step[diloco.steps] = flat(diloco.global_weights().values()).numpy()
        if sizes[-1:] != [size := (bpsr.size(), bpsr.info().servers)]:
            sizes.append(size)
            tell(size)
        rounds += bpsr.info().servers == 0 and diloco.steps % every == 0
        time.sleep(0.01)
    diloco.finish()
    inner = int(next(iter(optimizer.state.values()))["step"])
    tell((first, diloco.steps, inner, globals_by_step, flat(model.parameters()).numpy()))
    bpsr.shutdown()
