"""A folder of src includes only from itself and the folders above it."""

import os
import re
from pathlib import Path

import pytest

SRC = Path(__file__).resolve().parents[3] / "src"
LAYERS = ["base", "reactor", "ops", "net", "server", "observer", "sched", "cuda", "worker"]
WORKER_PARTS = ["objects", "lanes", "journal", "board", "call", "gpu", "session", "api"]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def includes(path):
    """The files of this project that path includes, relative to src."""
    for name in INCLUDE.findall(path.read_text()):
        found = [folder / name for folder in (path.parent, SRC) if (folder / name).is_file()]
        if found:
            yield Path(os.path.relpath(found[0], SRC))


def test_every_folder_has_its_place_in_the_order():
    folders = {path.relative_to(SRC).parts[0] for path in SRC.glob("*/**/*.[ch]")}
    assert {"base", "worker"} <= folders <= set(LAYERS)


@pytest.mark.parametrize("layer", [name for name in LAYERS if (SRC / name).is_dir()])
def test_a_folder_includes_only_from_above(layer):
    allowed = {"bpsr.h", *LAYERS[: LAYERS.index(layer) + 1]}
    edges = [(path, used) for path in (SRC / layer).rglob("*.[ch]") for used in includes(path)]
    assert edges
    assert [f"{path}: {used}" for path, used in edges if used.parts[0] not in allowed] == []


def test_a_part_of_the_worker_includes_only_from_those_before_it():
    worker = SRC / "worker"
    homes = {path.parent for path in worker.rglob("*.[ch]")}
    assert homes == {worker / part for part in WORKER_PARTS}
    for place, part in enumerate(WORKER_PARTS):
        later = {Path("worker", name) for name in WORKER_PARTS[place + 1 :]}
        edges = [(path, used) for path in (worker / part).glob("*.[ch]") for used in includes(path)]
        assert edges
        assert [f"{path}: {used}" for path, used in edges if used.parent in later] == []


def test_the_public_header_stands_alone():
    assert list(includes(SRC / "bpsr.h")) == []
