import shutil
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
NOT_SOURCE = shutil.ignore_patterns("_built", "__pycache__")
pytest.register_assert_rewrite("machines")


@pytest.fixture
def machines(build, tmp_path_factory):
    """Three for workers and three for servers. ./train and train.py check every result."""
    from lab import Lab
    from machines import NAMES, Machines

    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    # A short name, since Unix sockets are made in it.
    folder = tmp_path_factory.mktemp("m")
    with Lab(len(NAMES), rate=None) as lab, Machines(lab, folder) as made:
        for program in ("bpsr-sched", "bpsr-server"):
            (made.bin / program).symlink_to(build / program)
        (made.bin / "bpslaunch").symlink_to(build / "bpsr-run")
        for program in ("python", "torchrun"):
            path = SOURCE / "build/venv-frameworks/bin" / program
            made.add_program(program, f'#!/bin/sh\nexec "{path}" "$@"\n')
        # Beside the script, it comes before any that is installed.
        package = shutil.copytree(SOURCE / "python/bpsr", made.home / "bpsr", ignore=NOT_SOURCE)
        (package / "_built").mkdir()
        (package / "_built/libbpsr.so").symlink_to(build / ".libs/libbpsr.so")
        (made.home / "examples").symlink_to(SOURCE / "examples")
        (made.home / "train").symlink_to(build / "t/system/trainer")
        (made.home / "train.py").write_text("import os\nos.execl('train', 'train')\n")
        yield made
