"""Fixtures for the tests that start the real programs."""

import os
import pathlib
import sys

import pytest

SOURCE = pathlib.Path(__file__).resolve().parents[2]
sys.path.insert(0, str(SOURCE / "tools"))


@pytest.fixture(scope="session")
def build():
    """The build directory under test, with no job's variables left in the environment."""
    for name in list(os.environ):
        if name.startswith(("DMLC_", "BYTEPS_", "BPSR_", "SLURM_", "OMPI_", "PMI_")):
            del os.environ[name]
    return pathlib.Path(os.environ.get("TEST_BUILD_DIR", SOURCE / "build/release")).resolve()


@pytest.fixture(scope="session")
def sanitized(build):
    return "-fsanitize" in (build / "Makefile").read_text()
