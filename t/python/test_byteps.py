"""byteps.torch on four ranks. Starting a job is slow, so each makes many checks."""

import functools
import json
import pathlib
import re

import processes
import pytest

FOLDER = pathlib.Path(__file__).parent / "byteps_jobs"
RANKS = 4
# Each job's modules, flags for bpsr-run and variables.
JOBS = {
    "plain": (
        ["calls", "arithmetic", "pickles", "sampler", "training", "overlap", "lifetime"],
        [],
        {},
    ),
    "compressed": (["compression"], ["-s", "1"], {"BPSR_COMPRESSION": "topk:0.01"}),
    "asynchronous": (["asynchronous"], ["-s", "2"], {"BYTEPS_ENABLE_ASYNC": "1"}),
}


def checks_of(job):
    return [
        f"{module}.{name}"
        for module in JOBS[job][0]
        for name in re.findall(r"^def check_(\w+)", (FOLDER / f"{module}.py").read_text(), re.M)
    ]


@pytest.fixture(scope="module")
def outcome_of(bpsr_run, torch_python, tmp_path_factory):
    @functools.cache
    def run(job):
        _, flags, variables = JOBS[job]
        folder = tmp_path_factory.mktemp(job)
        launcher = [bpsr_run, "-n", str(RANKS), *flags, "--op-timeout=60", "--peer-timeout=60"]
        command = [*launcher, torch_python, FOLDER / "main.py", folder, *checks_of(job)]
        ended = processes.run("timeout", 160, *command, status=None, seconds=None, env=variables)
        return ended, [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]

    return run


@pytest.mark.parametrize(("job", "check"), [(job, c) for job in JOBS for c in checks_of(job)])
def test_on_every_rank(outcome_of, job, check):
    ended, reports = outcome_of(job)
    assert len(reports) == RANKS, ended.stderr
    for rank, report in enumerate(reports):
        if failure := report.get(check, "the job ended before this check"):
            pytest.fail(f"on rank {rank}, {failure}", pytrace=False)


@pytest.mark.parametrize("job", JOBS)
def test_the_job_ends_cleanly(outcome_of, job):
    ended, _ = outcome_of(job)
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr
