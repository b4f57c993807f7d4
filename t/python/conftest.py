"""These tests run against whichever bpsr is importable: in tools/check, the installed wheel."""

import contextlib
import os
import pathlib
import sys

import bpsr
import pytest
import warm

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "tools"))

for _name in [name for name in os.environ if name.startswith(("DMLC_", "BYTEPS_", "BPSR_"))]:
    del os.environ[_name]


@pytest.fixture(scope="session", autouse=True)
def _own_token_file(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="session")
def bpsr_run() -> pathlib.Path:
    """The launcher that belongs to the importable package."""
    return pathlib.Path(bpsr.__file__).parent / "_built" / "bpsr-run"


def _warm_torch():
    modules = ["torch._dynamo", "torch.distributed.launcher", "torch.distributed.fsdp", "pytest"]
    return warm.python_with(*modules)


def pytest_configure(config):
    """xdist's workers share one, and find torch's bytecode written."""
    if getattr(config.option, "numprocesses", None) and not hasattr(config, "workerinput"):
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        os.environ["TEST_TORCH_PYTHON"] = str(stack.enter_context(_warm_torch()))


@pytest.fixture(scope="session")
def torch_python():
    """Use it in place of sys.executable: it has imported torch, and nothing of bpsr."""
    if shared := os.environ.get("TEST_TORCH_PYTHON"):
        yield pathlib.Path(shared)
        return
    with _warm_torch() as program:
        yield program


@pytest.fixture
def cluster(bpsr_run):
    from elastic_jobs.cluster import Cluster  # Here, so that other tests needn't import torch.

    with contextlib.ExitStack() as stack:
        yield Cluster(stack, bpsr_run.parent)
