"""CUDA tensors in Python, as far as they go without a GPU: see gpu/pretend.py."""

import pathlib
import re

import pytest
from warm import run

HERE = pathlib.Path(__file__).resolve().parent
SCRIPT = HERE / "gpu" / "tensors.py"

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def doubles(build):
    folder = build / "t/gpu/doubles/.libs"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip(f"needs the driver's double: make -C {build} t/gpu/trial")
    return folder


@pytest.fixture(scope="module")
def outcomes(doubles, torch_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    return folder, run(folder, [torch_python, SCRIPT, folder], TEST_DOUBLES=doubles)


@pytest.mark.parametrize("check", re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.M))
def test_tensors(outcomes, check):
    for rank in range(2):
        outcome = (outcomes[0] / f"check_{check}.{rank}").read_text()
        assert outcome == "passed", outcome


def test_the_nccl_that_torch_loaded_is_found_unused(outcomes):
    """Had it not been found, or had it seemed to be the trainer's, that would be the reason."""
    assert re.search("not NCCL.* 0 and 1 .*GPU", outcomes[1])


def test_a_trainer_that_has_used_the_real_nccl_is_seen(doubles, torch_python, tmp_path):
    command = [torch_python, SCRIPT, tmp_path, "check_backend_collectives"]
    output = run(tmp_path, command, TEST_DOUBLES=doubles, TEST_TRAINER_USES_NCCL="1")
    assert re.search("not NCCL.*rank 1.*trainer", output)
    assert (tmp_path / "check_backend_collectives.0").read_text() == "passed"
