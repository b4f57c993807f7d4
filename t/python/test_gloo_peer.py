"""tools/benchmark's Gloo, at a small size. Nothing here asserts a speed."""

import json
import pathlib
import sys

import pytest
from lab import Lab
from processes import run

BENCHMARK = pathlib.Path(__file__).resolve().parents[2] / "tools" / "benchmark"


@pytest.mark.slow
def test_gloo_gives_right_results_on_the_lab(bpsr_run):
    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    names = ["2x2+2", "all-to-all"]
    command = [sys.executable, BENCHMARK, "--build", bpsr_run.parent, "--python", sys.executable]
    command += ["--json", "--io=libevent", "--peer=gloo", "--size=256K", "-n", "2", *names]
    done = run(*command, status=None, seconds=None)
    assert done.stdout, done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [each["error"] for each in runs] == [None] * len(names)
    assert [len(each["timings"]["Gloo"]["seconds"]) for each in runs] == [2] * len(names)
