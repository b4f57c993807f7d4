"""What all of pytest's suites share. No job's variables, and no user's token, reach a test."""

import os
import pathlib
import sys

import pytest

SOURCE = pathlib.Path(__file__).resolve().parents[1]
sys.path[:0] = [str(SOURCE / "t/support"), str(SOURCE / "tools")]
pytest.register_assert_rewrite("facts", "processes")

from lab.processes import SETTING_NAMES  # noqa: E402
from processes import Processes  # noqa: E402

for _name in list(filter(SETTING_NAMES.fullmatch, os.environ)):
    del os.environ[_name]


@pytest.fixture(scope="session", autouse=True)
def _own_token_file(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="session")
def build():
    """The build directory under test."""
    return pathlib.Path(os.environ.get("TEST_BUILD_DIR", SOURCE / "build/release")).resolve()


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started
