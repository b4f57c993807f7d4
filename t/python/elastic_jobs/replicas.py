"""Replicas of DiLoCo's in an elastic job."""

import os
import signal
import time

import bpsr
import bpsr.elastic
import pytest
import torch
import torch.distributed as dist
from bpsr.torch import DiLoCo
from diloco.method import adamw, batch_of, flat, learn, loss_of, model_of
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
    diloco = DiLoCo(model, optimizer, every, delay=min(2, every))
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


def train_in_epochs(tell, machine):
    """Machine 0 dies before it has a DiLoCo. Machine 1's first finish admits a newcomer."""
    model = model_of(machine)
    optimizer = adamw(model)
    bpsr.init()
    if machine == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    while machine == 1 and not has_failed():
        time.sleep(0.01)
    diloco, ends = DiLoCo(model, optimizer, 100), []
    for step in range(diloco.steps, 30):
        learn(model, optimizer, batch_of(machine, step))
        if machine == 1 and step == 9:
            tell("add a replica")
            while not bpsr.elastic.generation().newcomers:
                time.sleep(0.01)
        if step % 10 == 9:
            diloco.finish()
            ends.append(flat(model.parameters()).tolist())
    with pytest.raises(bpsr.Error, match="before the first step"):
        diloco.load_state_dict(diloco.state_dict())
    tell(ends)
    bpsr.shutdown()


def has_failed():
    try:
        bpsr.get_compression_state("any")
    except bpsr.Error:
        return True
    return False


def train_a_site_that_hears_unequally(tell, machine, site):
    """The job fails when one of its two ranks has ended a step, and the other is about to.

    Machine 2 is another replica, whose death does that."""
    model = model_of(machine)
    if machine < 2:
        dist.init_process_group("gloo", f"file://{site}", rank=machine, world_size=2)
        model = DistributedDataParallel(model)
    optimizer = adamw(model)
    bpsr.init()
    diloco = DiLoCo(model, optimizer, EVERY, delay=2)
    for step in range(20):
        optimizer.zero_grad()
        loss_of(model, batch_of(machine, step)).backward()
        if (machine, step) == (0, 8):
            time.sleep(0.3)
            tell("kill the other replica")
            while not has_failed():
                time.sleep(0.01)
        optimizer.step()
    tell(flat([*model.parameters(), *diloco.global_weights().values()]).tolist())
    diloco.finish()
    bpsr.shutdown()
