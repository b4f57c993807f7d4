"""CUDA tensors in Python, as far as they go without a GPU: see gpu/pretend.py."""

import pathlib
import re

import pytest
from warm import run

HERE = pathlib.Path(__file__).resolve().parent
SCRIPT = HERE / "gpu" / "tensors.py"

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def outcomes(build, torch_python, tmp_path_factory):
    doubles = build / "t/gpu/doubles/.libs"
    if not (doubles / "libcuda.so.1").exists():
        pytest.skip(f"needs the driver's double: make -C {build} t/gpu/trial")
    folder = tmp_path_factory.mktemp("gpu")
    return folder, run(folder, [torch_python, SCRIPT, folder], TEST_DOUBLES=doubles)


@pytest.mark.parametrize("check", re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.M))
def test_tensors(outcomes, check):
    for rank in range(2):
        outcome = (outcomes[0] / f"check_{check}.{rank}").read_text()
        assert outcome == "passed", outcome


def test_the_nccl_that_torch_loaded_is_found(outcomes):
    """Had it not been, that would be the reason given."""
    assert re.search("not NCCL.* 0 and 1 .*GPU", outcomes[1])


def test_the_script_for_real_gpus_runs_on_the_processor(torch_python, tmp_path):
    command = [torch_python, HERE.parent / "gpu/real_torch.py", "cpu"]
    assert "times Gloo" in run(tmp_path, command)
