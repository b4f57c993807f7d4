"""These tests run against whichever bpsr is importable: in tools/check, the installed wheel."""

import contextlib
import os
import pathlib

import bpsr
import processes
import pytest
import warm
from elastic_jobs.cluster import Cluster

# For the ranks' scripts that start daemons of their own.
_paths = [os.environ.get("PYTHONPATH"), os.path.dirname(processes.__file__)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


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
def cluster(tmp_path, bpsr_run, torch_python):
    with Cluster(tmp_path, bpsr_run.parent, torch_python) as made:
        yield made
