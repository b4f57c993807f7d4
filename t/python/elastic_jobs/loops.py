"""Training loops that a seed draws. Each rank runs them, and tells the test what went wrong."""

import contextlib
import dataclasses
import functools
import io
import random
import traceback
import zlib

import bpsr
import bpsr.torch
import byteps.torch as bps
import torch
import torch.distributed as dist
from byteps.torch.cross_barrier import CrossBarrier

SHAPES = [(128, 128), (8,), (80, 256)]
STEPS = 8
# What loses something of random gradients, and what carries a pattern exactly.
METHODS = {
    "fp16": "fp16",
    "bf16,ef=1": "bf16,ef=1",
    "int8": "int8",
    "onebit": "onebit",
    "topk:0.01": "topk:0.01",
    "randomk:0.1": "randomk:1024000",
    "dithering:4": "dithering:4",
}
WITH_MOMENTUM = {"compressor": "topk", "k": 0.01, "momentum": "nesterov"}
WRAPPERS = ["optimizer", "hook", "parallel", "cross barrier", "hook with a state"]
OPTIMIZERS = {
    "sgd": lambda own: torch.optim.SGD(own, 0.1, momentum=0.9, weight_decay=0.01),
    "nesterov": lambda own: torch.optim.SGD(own, 0.1, momentum=0.8, nesterov=True),
    "adamw": lambda own: torch.optim.AdamW(own, 0.01),
}


@dataclasses.dataclass
class Loop:
    seed: int
    method: object
    wrapper: str
    optimizer: str
    passes: int
    clips: bool
    has_schedule: bool
    overflow: int | None
    """With loss scaling, the step in which one rank's gradient is infinite."""
    events: dict


def draw(seed):
    """Any 40 seeds in a row pair each compressor with each wrapper."""
    dice, methods = random.Random(seed), [*METHODS, WITH_MOMENTUM]
    wrapper = WRAPPERS[seed % len(WRAPPERS)]
    # torch's process groups can't regroup, but they can be made again in a new job.
    kinds = ["resume", "rollback", "new job" if "hook" in wrapper else "regroup"]
    return Loop(
        seed,
        methods[seed % len(methods)],
        wrapper,
        dice.choice(list(OPTIMIZERS)),
        passes=dice.choice([1, 1, 3]),
        clips=dice.random() < 0.6,
        has_schedule=dice.random() < 0.6,
        overflow=dice.choice([None, dice.randrange(STEPS), dice.randrange(STEPS)]),
        events=dict(zip(dice.sample(range(1, STEPS - 1), 3), kinds, strict=True)),
    )


def generator(*key):
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


def noise(loop, rank, *when):
    return [torch.randn(shape, generator=generator(loop.seed, rank, when)) for shape in SHAPES]


@functools.cache
def signs(shape, spacing):
    dense = torch.randint(2, shape, generator=generator(shape)) * 2.0 - 1
    return dense * (torch.arange(dense.numel()) % spacing == 0).view(shape)


def pattern(loop, rank, *when):
    """A whole number times the same signs, of which topk gets one in 400."""
    factor = random.Random(repr((loop.seed, rank, when))).randint(-8, 8)
    return [factor * signs(shape, 400 if "topk" in loop.method else 1) for shape in SHAPES]


def mean_pattern(loop, _, *when):
    everyones = [pattern(loop, rank, *when) for rank in range(bps.size())]
    return [torch.stack(each).mean(0) for each in zip(*everyones, strict=True)]


def spike(loop, rank, *when):
    return [20 * each for each in noise(loop, rank, "spike", *when)]


class Dictated(torch.nn.Module):
    """Its gradients are its inputs."""

    def __init__(self):
        super().__init__()
        starts = (torch.randn(shape, generator=generator(shape)) for shape in SHAPES)
        self.tensors = torch.nn.ParameterList(starts)

    def forward(self, gradients):
        return sum((own * each).sum() for own, each in zip(self.tensors, gradients, strict=True))


class Learner:
    """Nothing tells bpsr of the scaler, or the hook of the optimizer. No method: one process."""

    def __init__(self, loop, method):
        self.loop, self.method = loop, method
        self.model = Dictated()
        self.optimizer = OPTIMIZERS[loop.optimizer](self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(
            self.optimizer, 0.7 if loop.has_schedule else 1
        )
        is_scaled = loop.overflow is not None
        self.scaler = torch.amp.GradScaler("cpu", 16, growth_interval=2, enabled=is_scaled)
        self.parts = [self.model, self.optimizer, self.schedule, self.scaler]
        self.hook_state = method
        if method is not None and loop.wrapper == "hook with a state":
            self.hook_state = bpsr.torch.CompressionState(method)
            self.parts.append(self.hook_state)
        self.wrap()

    def wrap(self):
        model, wrapper = self.model, self.method and self.loop.wrapper
        options = {"compression_params": self.method, "backward_passes_per_step": self.loop.passes}
        self.forward = model
        if wrapper == "optimizer":
            bps.DistributedOptimizer(self.optimizer, **options)
        elif wrapper == "cross barrier":
            CrossBarrier(model, self.optimizer, **options)
        elif wrapper == "parallel":
            self.forward = bps.parallel.DistributedDataParallel(
                model, compression_params=self.method
            )
        elif wrapper:
            self.forward = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05)
            self.forward.register_comm_hook(self.hook_state, bpsr.torch.compression_hook)

    def backward(self, step, gradients_of):
        self.optimizer.zero_grad()
        for number in range(self.loop.passes):
            gradients = gradients_of(self.loop, bps.rank(), step, number)
            if step == self.loop.overflow and (bps.rank() == 1 or self.method is None):
                gradients[0][3, 5] = torch.inf
            is_held = number + 1 < self.loop.passes and hasattr(self.forward, "no_sync")
            with self.forward.no_sync() if is_held else contextlib.nullcontext():
                self.scaler.scale(self.forward(gradients)).backward()

    def step(self, step, gradients_of):
        self.backward(step, gradients_of)
        if self.loop.clips:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 10.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()

    def save(self):
        saved = [part.state_dict() for part in self.parts]
        if self.hook_state in self.parts:
            saved[1].pop("bpsr_compression", None)  # So that only the hook's can restore it.
        torch.save(saved, file := io.BytesIO())
        return file.getvalue()

    def load(self, file):
        for part, saved in zip(self.parts, torch.load(io.BytesIO(file)), strict=True):
            part.load_state_dict(saved)

    def weights(self):
        return torch.cat([each.detach().flatten() for each in self.model.parameters()])


class Groups:
    """Default process groups, one after another."""

    def __init__(self, folder):
        self._stores = (f"file://{folder}/store-{number}" for number in range(10**6))

    def open(self):
        dist.init_process_group("bpsr", next(self._stores), rank=bps.rank(), world_size=bps.size())


def regroup(learner):
    """Between a commit and the regroup, which forgets them, come a step and half of another."""
    state = bps.elastic.TorchState(
        learner.model, learner.optimizer, schedule=learner.schedule, scaler=learner.scaler
    )
    generation = bpsr.elastic.generation().number

    @bps.elastic.run
    def run(state):
        if bpsr.elastic.generation().number == generation:
            state.commit()
            learner.step(-1, spike)
            learner.backward(-2, spike)
            learner.optimizer.zero_grad()
            bps.barrier()
            raise bpsr.Error("the test says so", bpsr.Status.REGROUP)

    run(state)
    assert bpsr.elastic.generation().number > generation


def meet_to_regroup():
    """The first rank that is through ends the generation, and so may fail the others' barrier."""
    try:
        dist.barrier()
    except bpsr.Error as error:
        if error.status != bpsr.Status.REGROUP:
            raise


def train(loop, method, gradients_of, events, groups, start=None):
    learner = Learner(loop, method)
    if start is not None:
        learner.load(start)
    for step in range(STEPS):
        if events.get(step) == "resume":
            saved, learner = learner.save(), Learner(loop, method)
            learner.load(saved)
        elif events.get(step) == "rollback":
            saved = learner.save()
            learner.step(-1, spike)
            learner.load(saved)
        elif events.get(step) == "regroup":
            regroup(learner)
        elif events.get(step) == "new job":
            saved = learner.save()
            meet_to_regroup()
            dist.destroy_process_group()
            bpsr.elastic.regroup(step)
            groups.open()
            learner = Learner(loop, method)
            learner.load(saved)
        learner.step(step, gradients_of)
    return learner.weights()


def same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check(loop, groups):
    if loop.method is not WITH_MOMENTUM:
        plain = train(loop, None, mean_pattern, {}, groups)
        same_bits(train(loop, METHODS[loop.method], pattern, loop.events, groups), plain)
    # Random draws follow from names, which differ from model to model: both start from one file.
    first = Learner(loop, loop.method)
    first.step(-3, noise)
    start = first.save()
    whole = train(loop, loop.method, noise, {}, groups, start)
    same_bits(train(loop, loop.method, noise, loop.events, groups, start), whole)
    same_bits(bps.broadcast(whole, 0), whole)
    assert whole.isfinite().all()


def run(tell, folder, seeds):
    """Tells None for each loop that holds."""
    bps.init()
    groups = Groups(folder)
    for loop in map(draw, seeds):
        try:
            if "hook" in loop.wrapper:
                groups.open()
            check(loop, groups)
            if "hook" in loop.wrapper:
                dist.destroy_process_group()
        except Exception:
            tell(f"{loop}\n{traceback.format_exc()}")
            raise
        tell(None)
    bps.shutdown()
