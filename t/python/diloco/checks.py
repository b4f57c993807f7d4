"""Usage: torchrun ... checks.py FOLDER, on four ranks"""

import contextlib
import copy
import gc
import io
import pathlib
import sys

import bpsr
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from bpsr.torch import DiLoCo
from method import Method, adamw, batch_of, flat, learn, loss_of, model_of
from rank_checks import RANK, SIZE, run_checks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

PLAIN = {"outer_lr": 0.7, "streaming": False, "compression": None}
STREAMING = {"outer_lr": 0.4, "fragments": 3, "delay": 2, "compression": None}


def plain_method(replicas=SIZE):
    return Method(model_of(0), replicas, 5, rate=0.7)


def streaming_method(replicas=SIZE):
    return Method(model_of(0), replicas, 5, rate=0.4, delay=2, alpha=0.5, is_cut=True)


def made(model=None, every=5, **options):
    model = model_of(RANK) if model is None else model
    optimizer = adamw(model)
    return model, optimizer, DiLoCo(model, optimizer, every, **options)


def trained(learner, steps, first=0, step_of=learn):
    model, optimizer, diloco = learner
    for step in range(first, steps):
        step_of(model, optimizer, batch_of(RANK, step))
    diloco.finish()
    return flat(model.parameters())


def assert_rounding_apart(actual, expected):
    assert_close(actual, expected, rtol=0, atol=2e-5)


def assert_same_everywhere(values):
    assert len(set(bpsr.allgather_object(values.numpy().tobytes()))) == 1


def check_without_streaming_it_is_the_method():
    for steps in (0, 20, 23):
        assert_rounding_apart(trained(made(**PLAIN), steps), plain_method().train(steps))


def check_streaming_is_the_method_too():
    for steps in (1, 20, 24):
        assert_rounding_apart(trained(made(**STREAMING), steps), streaming_method().train(steps))


def check_compressed_replicas_hold_the_same_global_bits_at_every_step():
    exact = trained(made(compression=None), 20)
    for options in ({}, {"compression": "onebit"}, {"compression": "topk:0.3"}):
        model, optimizer, diloco = learner = made(**options)
        start = flat(model.parameters())
        for step in range(20):
            learn(model, optimizer, batch_of(RANK, step))
            assert_same_everywhere(flat(diloco.global_weights().values()))
        assert_same_everywhere(end := trained(learner, 0))
        error = (end - exact).norm() / (exact - start).norm()
        assert 0 < error < (0.6 if options else 0.2), (options, error)


def check_accumulation_and_clipping_are_the_loop_s_own():
    def step_of(model, optimizer, batch):
        optimizer.zero_grad()
        for half in batch.split(4):
            loss_of(model, half).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    expected = streaming_method().train(12, step_of=step_of)
    assert_rounding_apart(trained(made(**STREAMING), 12, step_of=step_of), expected)


def is_left_out(batch):
    return batch[0, 0] > 0


def learn_unless_left_out(model, optimizer, batch):
    if not is_left_out(batch):
        learn(model, optimizer, batch)


def check_skipped_steps_keep_the_replicas_in_step():
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    def overflow(model, optimizer, batch):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch) * (torch.inf if is_left_out(batch) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        dist.barrier()

    def skip(model, optimizer, batch):
        learner[2].skip() if is_left_out(batch) else learn(model, optimizer, batch)
        dist.barrier()

    for step_of in (overflow, skip):
        learner = made(**PLAIN)
        expected = plain_method().train(15, step_of=learn_unless_left_out)
        assert_rounding_apart(trained(learner, 15, step_of=step_of), expected)


def check_replicas_may_step_unequally_often():
    assert_same_everywhere(trained(made(), 7 * RANK))
    alone = trained(made(**PLAIN), 13 if RANK == 0 else 0)
    assert_rounding_apart(alone, plain_method(1).train(13))


def check_training_may_go_on_after_a_finish():
    learner = made(**PLAIN)
    trained(learner, 10)
    assert_rounding_apart(trained(learner, 20, first=10), plain_method().train(20))


def check_weights_that_are_loaded_before_the_first_step_are_the_start():
    learner = made(model_of(9), **PLAIN)
    learner[0].load_state_dict(model_of(0).state_dict())
    resumed = load(made(**PLAIN), saved(learner))
    for each in (learner, resumed):
        assert_rounding_apart(trained(each, 10), plain_method().train(10))


def check_torch_s_default_device_is_not_bpsr_s():
    model, _, diloco = learner = made(Assorted())
    learn(*learner[:2], batch_of(RANK, 0))
    with torch.device("meta"):
        diloco.load_state_dict(diloco.state_dict())
        diloco.finish()
    assert_same_everywhere(model.norm.running_mean)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(RANK)
        self.frozen, self.norm = nn.Linear(12, 12).requires_grad_(False), nn.BatchNorm1d(12)
        self.first, self.tied, self.last = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 3)
        self.tied.weight = self.first.weight
        self.last.weight = nn.Parameter(torch.randn(12, 3).T)
        self.empty = nn.Parameter(torch.zeros(0))
        self.phases = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.register_buffer("mask", torch.full((3,), -torch.inf))
        self.register_buffer("cache", torch.zeros(1 + RANK), persistent=False)

    def forward(self, x):
        return self.last(self.tied(self.first(self.norm(self.frozen(x))))) + self.phases.abs()


def check_buffers_and_tied_and_frozen_weights():
    model, optimizer, diloco = made(Assorted())
    frozen = bpsr.broadcast_object(flat(Assorted().frozen.parameters()))
    for step in range(12 + RANK):
        learn(model, optimizer, batch_of(RANK, step))
    variance = model.norm.running_var.clone()
    diloco.finish()
    for tensor in model.state_dict().values():
        assert_same_everywhere(tensor)
    assert_close(model.norm.running_var, sum(bpsr.allgather_object(variance)) / SIZE)
    assert torch.equal(flat(model.frozen.parameters()), frozen)
    assert model.tied.weight is model.first.weight
    assert model.mask.isneginf().all()
    assert torch.equal(diloco.global_weights()["phases"], model.phases)


def check_a_weight_that_thaws_needs_a_new_one():
    model, optimizer, _ = learner = made(Assorted(), **PLAIN)
    model.frozen.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"frozen\.weight"):
        for step in range(5):
            learn(model, optimizer, batch_of(RANK, step))
    renewed = DiLoCo(model, optimizer, 5)
    for step in range(6):
        learn(model, optimizer, batch_of(RANK, step))
    renewed.finish()
    assert_same_everywhere(flat(model.frozen.parameters()))
    assert (learner[2].steps, renewed.steps) == (5, 6)


def check_other_types_of_weights():
    expected = streaming_method().train(20)
    moved = (expected - flat(model_of(0).parameters())).norm()
    for dtype, error in ((torch.bfloat16, 0.1), (torch.float64, 1e-4)):
        actual = trained(made(model_of(RANK, dtype), **STREAMING), 20)
        assert_same_everywhere(actual)
        assert (actual - expected).norm() < error * moved


def check_bfloat16_s_rounding_is_no_change():
    _, _, diloco = learner = made(model_of(0, torch.bfloat16), outer_momentum=0, **PLAIN)
    trained(learner, 5)
    before = flat(diloco.global_weights().values())
    for _ in range(5):
        diloco.skip()
    assert torch.equal(flat(diloco.global_weights().values()), before)


def saved(learner):
    torch.save([each.state_dict() for each in learner], file := io.BytesIO())
    return file.getvalue()


def load(learner, data):
    for holder, state in zip(learner, torch.load(io.BytesIO(data)), strict=True):
        holder.load_state_dict(state)
    return learner


def check_a_state_resumes_exactly_from_any_step():
    for options in ({"delay": 4}, {"compression": "onebit", "delay": 2}):
        model, optimizer, _ = learner = made(**options)
        states = []
        for step in range(12):
            states.append(saved(learner))
            learn(model, optimizer, batch_of(RANK, step))
        expected = trained(learner, 0)
        for step in range(5, 10):
            assert torch.equal(trained(load(made(**options), states[step]), 12, step), expected)
        # A rollback, with an exchange in flight.
        for step in range(3):
            learn(model, optimizer, batch_of(RANK, step))
        assert torch.equal(trained(load(learner, states[8]), 12, 8), expected)


def check_one_rank_may_save_for_all():
    options = {"fragments": 2, "delay": 4}  # So step 8 applies nothing.
    model, optimizer, _ = learner = made(**options)
    for step in range(7):
        learn(model, optimizer, batch_of(RANK, step))
    data = bpsr.broadcast_object(saved(learner) if RANK == 0 else None)
    before = flat(learner[2].global_weights().values())
    trained(learner, 0)
    resumed = load(made(**options), data)
    resumed[2].skip()
    assert resumed[2].steps == 8
    assert torch.equal(flat(resumed[2].global_weights().values()), before)
    assert_same_everywhere(trained(resumed, 14, 8))
    partly = load(made(**options), data) if RANK != 2 else made(**options)
    with pytest.raises(bpsr.Error, match="rank 2 has not loaded"):
        partly[2].skip()
    with pytest.raises(ValueError, match="every is 5"):
        load(made(every=6), data)


def check_a_replica_with_an_older_state_keeps_nobody_waiting():
    model, optimizer, _ = learner = made()
    for step in range(30):
        learn(model, optimizer, batch_of(RANK, step))
        if step == (2 if RANK == 1 else 29):
            data = saved(learner)
    trained(learner, 0)
    resumed = load(made(), data)
    for _ in range(8):
        resumed[2].skip()
        dist.barrier()
    assert_same_everywhere(trained(resumed, 0))


def batch_of_site(site, step):
    return torch.cat([batch_of(2 * site, step), batch_of(2 * site + 1, step)])


def sites():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("sites", "site"))["site"]


def check_a_replica_may_use_ddp():
    model = DistributedDataParallel(model_of(RANK), process_group=sites().get_group())
    expected = streaming_method(2).train(14, batch_of_site)
    assert_rounding_apart(trained(made(model, **STREAMING), 14), expected)


def check_a_replica_may_use_fsdp2():
    model = fully_shard(model_of(RANK // 2), mesh=sites())
    model, optimizer, diloco = made(model, **STREAMING)
    for step in range(14):
        learn(model, optimizer, batch_of(RANK, step))
    batch = batch_of(0, 0)
    with torch.no_grad():
        model(batch)
        diloco.finish()
        output = model(batch)
    model.reshard()
    expected, whole = streaming_method(2).train(14, batch_of_site), model_of(0)
    assert_rounding_apart(flat(model.parameters()), expected)
    nn.utils.vector_to_parameters(expected.float(), whole.parameters())
    assert_close(output, whole(batch).detach(), rtol=0, atol=1e-4)


def check_shards_resume_from_a_distributed_checkpoint():
    mesh, folder = sites(), pathlib.Path(sys.argv[1], "checkpoint")
    model, optimizer, diloco = learner = made(fully_shard(model_of(0), mesh=mesh), delay=3)
    for step in range(8):
        learn(model, optimizer, batch_of(RANK, step))
    inner = copy.deepcopy(optimizer.state_dict())
    dcp.save({"diloco": diloco}, checkpoint_id=folder)
    neighbours = bpsr.allgather_object(diloco.state_dict())[RANK ^ 1]
    expected = trained(learner, 14, 8)
    _, optimizer, diloco = learner = made(fully_shard(model_of(1), mesh=mesh), delay=3)
    with pytest.raises(ValueError, match="the state's"):
        diloco.load_state_dict(neighbours)
    dcp.load({"diloco": diloco}, checkpoint_id=folder)
    optimizer.load_state_dict(inner)
    assert torch.equal(trained(learner, 14, 8), expected)


def check_a_group_trains_by_itself():
    first = RANK - RANK % 2
    method = Method(model_of(first), 2, 5, rate=0.7)
    expected = method.train(10, lambda rank, step: batch_of(first + rank, step))
    for group in (sites().get_group(), bpsr.new_group([first, first + 1])):
        assert_rounding_apart(trained(made(group=group, **PLAIN), 10), expected)


def check_replicas_that_differ_are_refused():
    with pytest.raises(bpsr.Error, match="every is 6 on rank 3, but 5 on rank 0"):
        made(every=5 + (RANK == 3))
    with pytest.raises(bpsr.Error, match="shapes"):
        made(nn.Linear(3, 3 + (RANK == 1)))


def check_several_optimizers_make_one_step():
    model = model_of(RANK)
    optimizers = [adamw(layer) for layer in model[::2]]
    diloco = DiLoCo(model, optimizers, 5, **STREAMING)
    for step in range(12):
        model.zero_grad()
        loss_of(model, batch_of(RANK, step)).backward()
        for optimizer in optimizers:
            optimizer.step()
    diloco.finish()
    assert_rounding_apart(flat(model.parameters()), streaming_method().train(12))


def check_a_replica_that_has_diverged_fails_before_it_sends():
    model, _, diloco = learner = made(**PLAIN)
    diloco.skip()
    model[0].weight.data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError):
        trained(learner, 5)
    assert flat(diloco.global_weights().values()).isfinite().all()


def check_mistakes_are_warned_of():
    gc.collect()
    with pytest.warns(UserWarning, match="one replica") if RANK == 0 else contextlib.nullcontext():
        made(DistributedDataParallel(model_of(0)))
    model, _, diloco = made()
    learn(model, adamw(model), batch_of(RANK, 0))
    with pytest.warns(UserWarning, match="no step"):
        diloco.finish()
    with pytest.warns(UserWarning, match="finish"):
        made()[2].skip()
        gc.collect()


def check_bad_options_are_named():
    bad = {"every": 0, "delay": 6, "fragments": 1.5, "alpha": 1, "outer_lr": float("nan")}
    for name, value in (*bad.items(), ("outer_momentum", "high")):
        with pytest.raises(ValueError, match=name):
            made(**{name: value})
    with pytest.raises(ValueError, match="zip"):
        made(compression="zip")
    with pytest.raises(ValueError, match="streaming"):
        made(streaming=False, delay=1)


run_checks(globals(), "bpsr")
