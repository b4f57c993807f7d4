"""Fixtures for the tests that start the real programs."""

import contextlib
import ctypes
import itertools
import os
import pathlib
import sys

import pytest

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent / "support"))
pytest.register_assert_rewrite("harm", "harness")

collect_ignore = ["networks/test_rdma.py", "networks/test_verbs.py"]  # t/fabric/run names them.


def pytest_addoption(parser):
    parser.addoption(
        "--one-engine",
        action="store_true",
        help="run each test with one of its back ends and numbers of reactors, taking them in turn",
    )


def with_one_engine(items):
    variants = {}
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        others = repr([value for name, value in given.items() if name not in ("io", "engine")])
        variants.setdefault((item.path, item.originalname, others), []).append(item)
    return [each[turn % len(each)] for turn, each in enumerate(variants.values())]


def pytest_collection_modifyitems(config, items):
    """The longest waits go first, so that other tests run meanwhile."""
    if config.getoption("--one-engine", False):
        items[:] = with_one_engine(items)
    items.sort(key=lambda item: item.path.name != "test_patience.py")


@pytest.fixture(scope="session")
def sanitized(build):
    return "-fsanitize" in (build / "Makefile").read_text()


@pytest.fixture
def new_job(build, tmp_path):
    """Makes jobs whose processes end with the test. A crash or a sanitizer's report fails it."""
    from harness import Job  # Here, so that the tests that start no job need no NumPy.

    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make():
            folder = tmp_path / f"job-{next(numbers)}"
            folder.mkdir()
            return stack.enter_context(Job(build, folder))

        yield make


@pytest.fixture
def lab():
    """Three hosts. Tests name it before job, so that it is removed after their processes end."""
    from lab import Lab

    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    if os.environ.get("TEST_RDMA", "") in ("double", "verbs"):
        pytest.skip("neither the fabric's double nor Soft-RoCE reaches other network namespaces")
    with Lab(3) as built:
        yield built


@pytest.fixture
def job(new_job):
    return new_job()


@pytest.fixture(scope="session")
def why_no_uring():
    """Asks the kernel and not bpsr, whose broken back end would otherwise only be skipped."""
    io_uring_setup, single_issuer, defer_taskrun = 425, 1 << 12, 1 << 13
    parameters = (ctypes.c_uint32 * 30)(0, 0, single_issuer | defer_taskrun)
    ring = ctypes.CDLL(None, use_errno=True).syscall(io_uring_setup, 1, parameters)
    if ring < 0:
        return f"io_uring is unavailable: {os.strerror(ctypes.get_errno())}"
    os.close(ring)
    return None


@pytest.fixture(params=["uring", "libevent"])
def io(request, why_no_uring):
    if request.param == "uring" and why_no_uring:
        pytest.skip(why_no_uring)
    return request.param


@pytest.fixture(params=[1, 3], ids=["1-reactor", "3-reactors"])
def engine(request, io):
    """The settings for each back end, with one reactor and with several."""
    return {"BPSR_IO": io, "BPSR_CORES": request.param}


@pytest.fixture
def launcher(build, processes):
    from launching import Launcher

    return Launcher(build / "bpsr-run", processes)


@pytest.fixture
def bpslaunch(launcher, tmp_path):
    (tmp_path / "bpslaunch").symlink_to(launcher.program)
    launcher.program = tmp_path / "bpslaunch"
    return launcher
