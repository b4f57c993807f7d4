"""These tests run against whichever bpsr is importable: in tools/check, the installed wheel."""

import os
import pathlib
import sys

import bpsr
import pytest
import warm

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "tools"))

for _name in [name for name in os.environ if name.startswith(("DMLC_", "BYTEPS_", "BPSR_"))]:
    del os.environ[_name]


@pytest.fixture(scope="session")
def bpsr_run() -> pathlib.Path:
    """The launcher that belongs to the importable package."""
    return pathlib.Path(bpsr.__file__).parent / "_built" / "bpsr-run"


@pytest.fixture(scope="session")
def torch_python():
    """Use it in place of sys.executable: it has imported torch, and nothing of bpsr."""
    modules = ["torch._dynamo", "torch.distributed.launcher", "torch.distributed.fsdp", "pytest"]
    with warm.python_with(*modules) as program:
        yield program
