"""Accelerate, Trainer and Lightning on bpsr. They can fall back to Gloo, so bytes are counted."""

import pathlib
import re

import pytest
import torch
from warm import python_with, torchrun

HERE = pathlib.Path(__file__).resolve().parent
TRAIN = HERE / "libraries" / "train.py"
FINETUNE = HERE.parents[1] / "examples" / "torch_finetune.py"
RANKS = 2
DISTILBERT_BYTES = 4 * 66_955_010

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
each_library = pytest.mark.parametrize("library", ["accelerate", "trainer", "lightning"])


@pytest.fixture(scope="module")
def python():
    modules = ["torch.distributed.launcher", "accelerate", "lightning", "transformers:Trainer"]
    with python_with(*modules, "transformers:AutoTokenizer") as program:
        yield program


def train(python, folder, launcher=(), backend=(), **variables):
    torchrun(python, folder, *launcher, TRAIN, folder, *backend, **variables)
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(RANKS)]


@pytest.fixture(scope="module")
def on_gloo(python, tmp_path_factory):
    return train(python, tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module", params=["named", "unedited"])
def on_bpsr(python, request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "named":
        return train(python, folder, backend=["bpsr"])
    return train(python, folder, launcher=["-m", "bpsr.torch"])


@each_library
def test_the_baseline_learns_without_bpsr(on_gloo, library):
    for rank in on_gloo:
        assert rank[library]["last_loss"] < rank[library]["first_loss"]
        assert rank[library]["moved_bytes"] == 0


@each_library
def test_bpsr_moves_the_gradients(on_bpsr, library):
    for rank in on_bpsr:
        assert rank[library]["moved_bytes"] >= rank[library]["gradient_bytes"]


@each_library
def test_training_matches_gloo(on_bpsr, on_gloo, library):
    for ours, theirs in zip(on_bpsr, on_gloo, strict=True):
        torch.testing.assert_close(ours[library]["weights"], theirs[library]["weights"])
        assert ours[library]["last_loss"] == pytest.approx(theirs[library]["last_loss"], rel=1e-5)


@each_library
def test_ranks_hold_the_same_bits(on_bpsr, library):
    first, second = (rank[library]["weights"] for rank in on_bpsr)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture(scope="module")
def compressed(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    return folder, train(python, folder, ["-m", "bpsr.torch"], BPSR_COMPRESSION="topk:0.01")


@each_library
def test_the_variable_compresses_an_unedited_script(compressed, on_gloo, library):
    first, second = (rank[library] for rank in compressed[1])
    assert min(on_gloo[0][library]["non_zero_shares"]) > 0.9
    assert all(0.009 < share <= 0.01 for share in first["non_zero_shares"])
    assert first["last_loss"] < first["first_loss"]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


def test_the_libraries_checkpoints_have_the_error_feedback(compressed):
    [of_trainer] = compressed[0].glob("trainer/*/optimizer.pt")
    [of_lightning] = compressed[0].glob("lightning/*/*.ckpt")
    for state in (torch.load(of_trainer), *torch.load(of_lightning)["optimizer_states"]):
        [(_, saved)] = state["bpsr_compression"]["rank 0"]
        assert saved.nbytes >= 4 * 64 * 1024


def test_the_example_fine_tunes_distilbert(python, tmp_path):
    steps = 6
    printed = torchrun(python, tmp_path, FINETUNE, f"--steps={steps}")
    before, after = re.search(r"loss: ([\d.]+) before, ([\d.]+) after", printed).groups()
    assert float(after) < 0.95 * float(before)
    assert int(re.search(r"bpsr moved (\d+) bytes", printed)[1]) >= steps * DISTILBERT_BYTES
