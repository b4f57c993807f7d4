"""byteps.torch on four ranks. Starting torch is slow, so one job makes all the checks."""

import json
import pathlib
import re
import subprocess

import pytest

JOBS = pathlib.Path(__file__).parent / "byteps_jobs"
RANKS = 4
CHECKS = [
    f"{module}.{name}"
    for module in ("calls", "training", "overlap", "lifetime")
    for name in re.findall(r"^def check_(\w+)", (JOBS / f"{module}.py").read_text(), re.MULTILINE)
]

Outcome = tuple[subprocess.CompletedProcess[str], list[dict[str, str | None]]]


@pytest.fixture(scope="module")
def outcome(
    bpsr_run: pathlib.Path, torch_python: pathlib.Path, tmp_path_factory: pytest.TempPathFactory
) -> Outcome:
    folder = tmp_path_factory.mktemp("byteps")
    launcher = [str(bpsr_run), "-n", str(RANKS), "--op-timeout", "60", "--peer-timeout", "60"]
    command = [*launcher, str(torch_python), str(JOBS / "main.py"), str(folder), *CHECKS]
    job = subprocess.run(command, capture_output=True, text=True, timeout=170)
    return job, [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


@pytest.mark.parametrize("check", CHECKS)
def test_on_every_rank(outcome: Outcome, check: str) -> None:
    job, reports = outcome
    assert len(reports) == RANKS, job.stderr
    for rank, report in enumerate(reports):
        if failure := report.get(check, "the job ended before this check"):
            pytest.fail(f"on rank {rank}, {failure}", pytrace=False)


def test_the_job_ends_cleanly(outcome: Outcome) -> None:
    job, _ = outcome
    assert job.returncode == 0, job.stderr
    assert "Traceback" not in job.stderr
