"""Random programs of torch.distributed calls give Gloo's results. TEST_SEEDS=7 or 1-5000 picks."""

import os
import pathlib

import pytest
from differential import programs
from warm import run

MAIN = pathlib.Path(__file__).resolve().parent / "differential" / "main.py"
FIRST, LAST = 0, 299


# Each program has a time limit of its own.
@pytest.mark.timeout(0)
def test_random_programs_give_gloos_results(torch_python, tmp_path):
    seeds = os.environ.get("TEST_SEEDS", f"{FIRST}-{LAST}")
    printed = run(tmp_path, [torch_python, MAIN, seeds])
    assert "programs gave Gloo's results" in printed
    assert "Traceback" not in printed, printed


def test_the_usual_seeds_take_every_step_often():
    text = "".join(programs.write(seed) for seed in range(FIRST, LAST + 1))
    for step in (*programs.STEPS, programs.compiled):
        assert text.count(f"# {step.__name__}\n") >= 10, step.__name__
    assert text.count("destroy(world)") >= 10
