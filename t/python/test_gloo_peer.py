"""tools/benchmark's Gloo, at a small size. Nothing here asserts a speed."""

import json
import pathlib
import subprocess
import sys

import pytest
from lab import Lab

BENCHMARK = pathlib.Path(__file__).resolve().parents[2] / "tools" / "benchmark"


@pytest.mark.slow
def test_gloo_gives_right_results_on_the_lab(bpsr_run):
    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    names = ["2x2+2", "all-to-all"]
    command = [sys.executable, BENCHMARK, "--build", bpsr_run.parent, "--python", sys.executable]
    command += ["--json", "--io=libevent", "--peer=gloo", "--size=256K", "-n", "2", *names]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout, done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [run["error"] for run in runs] == [None] * len(names)
    assert [len(run["timings"]["Gloo"]["seconds"]) for run in runs] == [2] * len(names)
