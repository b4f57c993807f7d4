"""CUDA tensors in Python, as far as they go without a GPU: see gpu/pretend.py."""

import os
import pathlib
import re
import subprocess

import pytest

HERE = pathlib.Path(__file__).resolve().parent
SCRIPT = HERE / "gpu" / "tensors.py"
BUILD = pathlib.Path(os.environ.get("TEST_BUILD_DIR", HERE.parents[1] / "build/release"))
DOUBLES = BUILD / "t/gpu/doubles/.libs"

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def outcomes(torch_python, tmp_path_factory):
    if not (DOUBLES / "libcuda.so.1").exists():
        pytest.skip(f"needs the driver's double: make -C {BUILD} t/gpu/trial")
    folder = tmp_path_factory.mktemp("gpu")
    variables = {"TEST_DOUBLES": str(DOUBLES), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [torch_python, SCRIPT, folder], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return folder, result.stderr


@pytest.mark.parametrize("check", re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.M))
def test_tensors(outcomes, check):
    for rank in range(2):
        outcome = (outcomes[0] / f"check_{check}.{rank}").read_text()
        assert outcome == "passed", outcome


def test_the_nccl_that_torch_loaded_is_found(outcomes):
    """Had it not been, that would be the reason given."""
    assert "not NCCL, since ranks 0 and 1 share a GPU" in outcomes[1]


def test_the_script_for_real_gpus_runs_on_the_processor(torch_python):
    command = [torch_python, HERE.parent / "gpu/real_torch.py", "cpu"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0 and "times Gloo" in result.stdout, result.stdout + result.stderr
