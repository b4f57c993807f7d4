"""The functions that ranks run. Each tells the test its news."""

import os
import signal
import sys
import time
import warnings

import bpsr
import bpsr.elastic
import byteps.torch as bps
import numpy as np
import torch
import torch.distributed.run
from torch.utils.data import DataLoader, TensorDataset

SAMPLES, BATCH, EPOCHS = 101, 5, 3
SHUFFLING_SEED = 17
DEATH_STEP, NEWCOMER_STEP, SERVER_STEP = 3, 10, 14


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def commit_until(state, condition):
    while not condition():
        time.sleep(0.01)
        state.check_host_updates()


# ---- PyTorch ----


def dataset():
    generator = torch.Generator().manual_seed(5)
    inputs = torch.randn(SAMPLES, 12, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, torch.randint(3, (SAMPLES,), generator=generator))


def learner(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(12, 20), torch.nn.Tanh(), torch.nn.Linear(20, 3))
    optimizer = torch.optim.Adam(model.double().parameters(), lr=0.02)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)


def learn(model, optimizer, schedule, batch):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()
    schedule.step()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def train(tell, machine, wrapper):
    """Machine 0 dies in the middle of a backward pass, one step after a commit."""
    bps.init()
    inner, optimizer, schedule = learner(seed=machine)
    model = inner
    if wrapper == "DistributedOptimizer":
        optimizer = bps.DistributedOptimizer(optimizer, inner.named_parameters())
    else:
        model = bps.parallel.DistributedDataParallel(inner)
    sampler = bps.elastic.ElasticSampler(dataset(), seed=SHUFFLING_SEED)
    state = bps.elastic.TorchState(
        inner, optimizer, schedule=schedule, sampler=sampler, epoch=0, sizes=[]
    )
    resets = []
    state.register_reset_callbacks([lambda: resets.append((len(state.sizes), bps.size()))])

    def take_step(batch):
        step = len(state.sizes)
        if step == DEATH_STEP and machine == 0:
            inner[0].weight.register_hook(die)
        if step == NEWCOMER_STEP and bps.size() < 3:
            tell("add a worker")
            commit_until(state, lambda: False)
        if step == SERVER_STEP and bpsr.info().servers > 0:
            tell("kill the server")
            while bpsr.info().servers > 0:
                time.sleep(0.01)
        learn(model, optimizer, schedule, batch)
        sampler.record_batch(step, BATCH)
        state.sizes.append(bps.size())
        if step % 2:
            state.commit()

    @bps.elastic.run
    def run(state):
        for state.epoch in range(state.epoch, EPOCHS):  # noqa: B020
            sampler.set_epoch(state.epoch)
            for batch in DataLoader(sampler.dataset, BATCH, sampler=sampler):
                take_step(batch)
        return weights(inner)

    tell({"weights": run(state), "sizes": state.sizes, "resets": resets, "rank": bps.rank()})
    bps.shutdown()


RATE, MOMENTUM, STEPS = 0.125, 0.5, 14
SPARSITY = 16


def target(rank, step):
    return np.random.default_rng([rank, step]).integers(1000, size=2**15).astype(np.float32)


def train_with_state_in_the_job(tell, machine):
    """One tensor is trained asynchronously, and one with so few gradients that topk drops none.
    Machine 1 is slow, and dies one step after a commit, with the others' gradients unscaled."""
    warnings.filterwarnings("error", "weights were changed")
    bps.init()
    model = torch.nn.ParameterList(torch.tensor(target(machine, 0)) for _ in range(3))
    shared, compressed, hastened = model
    adding = bps.DistributedOptimizer(torch.optim.SGD([shared], RATE))
    sgd = torch.optim.SGD([compressed], RATE, MOMENTUM, nesterov=True)
    averaging = bps.DistributedOptimizer(sgd, asynchronous=False)
    hastening = bps.DistributedOptimizer(
        torch.optim.SGD([hastened], RATE, MOMENTUM),
        asynchronous=False,
        compression_params={"momentum": "nesterov"},
    )
    scaler = torch.amp.GradScaler("cpu")

    @bps.elastic.run
    def run(state):
        while (step := len(state.steps)) < STEPS:
            if step == NEWCOMER_STEP and bps.size() == 1:
                tell("add a worker")
                commit_until(state, lambda: False)
            own = torch.tensor(target(bps.rank(), step))
            model.zero_grad()
            for parameter, optimizer in ((compressed, averaging), (hastened, hastening)):
                ((parameter - own)[::SPARSITY].square().sum() / 2).backward()
                optimizer.step()
            scaler.scale(shared @ own).backward()
            scaler.unscale_(adding)
            if step == DEATH_STEP and bps.size() == 2:
                (die if machine == 1 else bps.barrier)()
            time.sleep(0.05 * bps.rank())
            scaler.step(adding)
            scaler.update()
            state.steps.append((bpsr.elastic.generation().number, bps.size()))
            if step % 2:
                state.commit()

    state = bps.elastic.TorchState(
        model, adding, averaging=averaging, hastening=hastening, scaler=scaler, steps=[]
    )
    run(state)
    tell((state.steps, *(each.detach().numpy() for each in model)))
    bps.shutdown()


# ---- No framework ----


def addend(machine, step):
    return np.random.default_rng([machine, step]).integers(1000, size=5)


def add_up(tell, machine):
    """In step 1 all get the sum. Then machine 0 dies, and only machine 2 can commit."""
    bpsr.init()

    @bpsr.elastic.run
    def run(state):
        while state.step < 3:
            state.total += bpsr.push_pull(addend(machine, state.step), average=False)
            state.step += 1
            if state.step == 2 and bpsr.size() == 3:
                tell("summed")
                sys.stdin.read()
                if machine == 0:
                    die()
                if machine == 1:
                    bpsr.barrier()
            state.commit()
        generation = bpsr.elastic.generation()
        return state.total, generation.holder, generation.behind

    tell(run(bpsr.elastic.State(step=0, total=np.zeros(5, np.int64))))
    bpsr.shutdown()


def outlast_with(tell, state, generation):
    @bpsr.elastic.run
    def run(state):
        tell(bpsr.elastic.generation().number)
        commit_until(state, lambda: bpsr.elastic.generation().number >= generation)

    run(state)


def outlast(tell, generation):
    bpsr.init()
    outlast_with(tell, bpsr.elastic.State(secret=2718), generation)
    bpsr.shutdown()


def work_in_two_parts(tell):
    bpsr.init()
    state = bpsr.elastic.State()
    try:
        bpsr.elastic.run(lambda state: None)(state)
        outlast_with(tell, state, 3)
    except bpsr.Error as error:
        tell(str(error))
    bpsr.shutdown()


# ---- New jobs at daemons that persist ----


def suspend_and_resume(tell, machine, jobs):
    """jobs lists each job's machines. One optimizer serves for all."""
    model, optimizer, schedule = learner(seed=0)
    for number, machines in enumerate(jobs):
        if machine not in machines:
            continue
        if number == 0:
            bps.init()
            optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
        else:
            bps.resume(len(machines), 1, machines.index(machine))
        learn(model, optimizer, schedule, dataset()[BATCH * machine : BATCH * (machine + 1)])
        tell((bps.rank(), bps.size(), bpsr.info().servers, weights(model)))
        bps.suspend()


def torchrun(tell, *arguments):
    tell(os.getpid())
    sys.argv = ["torchrun", *arguments]
    torch.distributed.run.main()
