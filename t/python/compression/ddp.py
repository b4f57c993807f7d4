"""Usage: torchrun ... -m bpsr.torch ddp.py FOLDER, with BPSR_COMPRESSION=topk:0.01

DDP as a script uses it that knows nothing of compression. Each check's gradients are compared with
top-k and error feedback worked out here.
"""

import contextlib
import copy
import gc
import io
import pathlib
import pickle
import sys
import warnings
import weakref

import bpsr.torch
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_checks import RANK, SIZE, run_checks, values
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

SHAPES = [(128, 128), (7,), (130, 130)]
LEAST_COMPRESSED = 65536 // 4


class Dictated(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self):
        super().__init__()
        self.tensors = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)

    def forward(self, gradients):
        return sum((t * g).sum() for t, g in zip(self.tensors, gradients, strict=True))


class TopK:
    """Each rank is a machine, and the server compresses the mean again."""

    def __init__(self):
        self.residuals = {}

    def send(self, key, x):
        if x.numel() < LEAST_COMPRESSED:
            return x
        whole = x + self.residuals.get(key, 0)
        sent = whole * (whole.abs() >= whole.abs().flatten().topk(x.numel() // 100).values[-1])
        self.residuals[key] = whole - sent
        return sent

    def __call__(self, everyones):
        means = []
        for place, column in enumerate(zip(*everyones, strict=True)):
            sent = [self.send((place, rank), x) for rank, x in enumerate(column)]
            means.append(self.send(place, torch.stack(sent).mean(0)))
        return means


def exact(everyones):
    return [torch.stack(column).mean(0) for column in zip(*everyones, strict=True)]


def inputs(step, rank=RANK, times=1):
    return [times * values(shape, step, rank, place) for place, shape in enumerate(SHAPES)]


def everyones(step):
    return [inputs(step, rank) for rank in range(SIZE)]


def replicated(**options):
    return DistributedDataParallel(Dictated(), bucket_cap_mb=0.05, **options)


def gradients(model, step):
    model(inputs(step)).backward()
    found = [parameter.grad.clone() for parameter in model.parameters()]
    model.zero_grad()
    return found


def follows(model, average, steps=range(3), **tolerances):
    for step in steps:
        assert_close(gradients(model, step), average(everyones(step)), **tolerances)


def check_with_each_of_ddps_options():
    follows(replicated(), TopK())
    for option in ("static_graph", "find_unused_parameters", "gradient_as_bucket_view"):
        follows(replicated(**{option: True}), TopK())
    follows(replicated(process_group=dist.new_group(backend="gloo")), TopK())


def check_compiled():
    follows(torch.compile(DistributedDataParallel(Dictated()), backend="aot_eager"), TopK())


def check_no_sync():
    model, average = replicated(), TopK()
    for step in range(3):
        with model.no_sync():
            model(inputs(step)).backward()
        doubled = [inputs(step, rank, times=2) for rank in range(SIZE)]
        assert_close(gradients(model, step), average(doubled))


def check_join_with_either_divisor_and_a_rank_that_has_no_data():
    for divides_by_all, shared_steps in [(True, 1), (False, 1), (False, 0)]:
        model, average = replicated(), TopK()
        with model.join(divide_by_initial_world_size=divides_by_all):
            follows(model, average, range(shared_steps))
            for step in range(shared_steps, 3 if RANK == 0 else 0):
                alone = [inputs(step, times=1 if divides_by_all else SIZE), inputs(step, times=0)]
                assert_close(gradients(model, step), average(alone))


def check_a_copy_compresses_too_and_a_pickle_needs_no_bpsr():
    follows(model := replicated(), TopK())
    assert b"bpsr" not in pickle.dumps(model)
    follows(pickle.loads(pickle.dumps(model)), TopK())
    follows(copy.deepcopy(model), TopK())


def check_a_model_is_freed():
    follows(model := replicated(), TopK())
    parameter = weakref.ref(next(model.parameters()))
    del model
    gc.collect()
    assert parameter() is None


def check_the_optimizers_checkpoint_has_the_error_feedback():
    model, average, file = replicated(), TopK(), io.BytesIO()
    follows(model, average)
    torch.save(torch.optim.Adam(model.parameters()).state_dict(), file)
    resumed = replicated()
    torch.optim.Adam(resumed.parameters()).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    follows(resumed, average, range(3, 6))


def check_a_distributed_checkpoint_keeps_each_ranks_error_feedback():
    model, average, folder = replicated(), TopK(), pathlib.Path(sys.argv[1], "checkpoint")
    follows(model, average)
    dcp.save(torch.optim.SGD(model.parameters()).state_dict(), checkpoint_id=folder)
    resumed = replicated()
    gradients(resumed, 9)
    optimizer = torch.optim.SGD(resumed.parameters())
    state = optimizer.state_dict()
    dcp.load(state, checkpoint_id=folder)
    optimizer.load_state_dict(state)
    follows(resumed, average, range(3, 6))


def check_sparse_complex_and_channels_last_gradients():
    """Each has fewer non-zeros than top-k keeps, so the mean is exact."""
    complex_layer = nn.Linear(128, 128, bias=False, dtype=torch.complex64)
    convolution = nn.Conv2d(64, 64, 3, bias=False).to(memory_format=torch.channels_last)
    for module, x in [
        (nn.Embedding(300, 64, sparse=True), torch.tensor([RANK, 7])),
        (complex_layer, torch.eye(128)[RANK] * (1 + 2j)),
        (convolution, torch.eye(576)[5 + RANK].view(1, 64, 3, 3)),
    ]:
        plain = copy.deepcopy(module)
        model = DistributedDataParallel(module)
        for each in (plain, model):
            each(x).flatten()[:3].real.sum().backward()
        expected = plain.weight.grad.to_dense().contiguous() / SIZE
        dist.all_reduce(expected)
        assert_close(module.weight.grad.to_dense(), expected)


def check_registering_compression_hook_changes_nothing():
    def wrapper(state, bucket):
        return bpsr.torch.compression_hook(state, bucket)

    for hook in (bpsr.torch.compression_hook, wrapper):
        model, average = replicated(), TopK()
        follows(model, average)
        model.register_comm_hook(None, hook)
        follows(model, average, range(3, 5))


@contextlib.contextmanager
def saying(*texts):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield
    said = [str(each.message) for each in said if "BPSR_COMPRESSION" in str(each.message)]
    assert len(said) == len(texts) * (RANK == 0), said
    assert all(text in message for text, message in zip(texts, said, strict=False)), said


def check_the_scripts_own_hook_takes_over_and_that_is_said_once():
    with saying("own DDP hook"):
        for steps_before in (0, 2):
            follows(model := replicated(), TopK(), range(steps_before))
            model.register_comm_hook(None, default_hooks.allreduce_hook)
            follows(model, exact)
            with pytest.raises(RuntimeError, match="once"):
                model.register_comm_hook(None, default_hooks.allreduce_hook)
        model = replicated()
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        follows(model, exact)
        model = replicated()
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        follows(model, lambda all: [x.float() for x in exact([[x.half() for x in r] for r in all])])


run_checks(globals())
