"""BPSR_COMPRESSION for scripts that have no hook. Each script runs once, for all of its checks."""

import functools
import pathlib
import re

import pytest
from warm import torchrun

SCRIPTS = pathlib.Path(__file__).resolve().parent / "compression"
TAKE_OVER = ["-m", "bpsr.torch"]
JOBS = {"ddp.py": (TAKE_OVER, ' "Top-K:1%" '), "fsdp.py": ([], "bf16")}

pytestmark = pytest.mark.timeout(600)


def checks_of(script):
    return re.findall(r"^def (check_\w+)", (SCRIPTS / script).read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def outcomes_of(torch_python, tmp_path_factory):
    @functools.cache
    def run(script):
        folder, (launcher, compressor) = tmp_path_factory.mktemp("compression"), JOBS[script]
        command = [*launcher, SCRIPTS / script, folder]
        return folder, torchrun(torch_python, folder, *command, BPSR_COMPRESSION=compressor)

    return run


@pytest.mark.parametrize(("script", "check"), [(s, c) for s in JOBS for c in checks_of(s)])
def test_on_every_rank(outcomes_of, script, check):
    folder, _ = outcomes_of(script)
    for rank in range(2):
        if (outcome := (folder / f"{check}.{rank}").read_text()) != "passed":
            pytest.fail(f"rank {rank}: {outcome}", pytrace=False)


@pytest.mark.parametrize("script", JOBS)
def test_nothing_is_said_where_it_works(outcomes_of, script):
    assert "BPSR_COMPRESSION" not in outcomes_of(script)[1]


@pytest.mark.parametrize(
    ("launcher", "way", "steps", "compressor", "cause"),
    [
        ([], "ddp", 2, "int8", "-m bpsr.torch"),
        ([], "fsdp1", 110, "int8", "FSDP1"),
        ([], "fsdp2", 110, "int8,ef=1", "error feedback"),
        (TAKE_OVER, "python", 2, "int8", "python_reducer"),
        (TAKE_OVER, "named", 2, "int8", "its own compressor"),
        (TAKE_OVER, "small", 2, "int8", "BYTEPS_MIN_COMPRESS_BYTES"),
    ],
)
def test_where_it_has_no_effect_that_is_said_once(
    torch_python, tmp_path, launcher, way, steps, compressor, cause
):
    command = [*launcher, SCRIPTS / "unheeded.py", way, str(steps)]
    printed = torchrun(torch_python, tmp_path, *command, BPSR_COMPRESSION=compressor)
    [said] = re.findall(r"BPSR_COMPRESSION .*", printed)
    assert cause in said
