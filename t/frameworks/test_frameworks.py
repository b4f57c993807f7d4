"""The bindings on two ranks. Importing a framework is slow, so one job makes all of its checks."""

import functools
import json
import os
import pathlib
import re
import subprocess

import pytest

HERE = pathlib.Path(__file__).resolve().parent
RANKS = 2
MODULES = {
    "tensorflow": ("of_tensorflow", "of_keras", "of_strategy", "of_jax"),
    "mxnet": ("of_mxnet",),
}
CHECKS = [
    (venv, f"{module}.{name}")
    for venv, modules in MODULES.items()
    for module in modules
    for name in re.findall(r"^def check_(\w+)", (HERE / f"checks/{module}.py").read_text(), re.M)
]


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    chosen = [
        (item.callspec.params["venv"], item.callspec.params["check"])
        for item in request.session.items
        if item.originalname == "test_on_every_rank"
    ]

    @functools.cache
    def run(venv):
        folder, bin = tmp_path_factory.mktemp(venv), HERE.parents[1] / f"build/venv-{venv}/bin"
        ours = ("DMLC_", "BYTEPS_", "BPSR_", "KERAS_")
        variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        launcher = [bin / "bpsr-run", "-n", str(RANKS), "--op-timeout=60", "--peer-timeout=60"]
        # So few threads that operations which wait for one another would soon have them all.
        variables.update(KERAS_HOME=str(folder), OMP_NUM_THREADS="1", TF_NUM_INTEROP_THREADS="2")
        checks = [check for where, check in chosen if where == venv]
        job = subprocess.run(
            ["timeout", "280", *launcher, bin / "python", HERE / "checks/main.py", *checks],
            cwd=folder,
            env=variables,
            capture_output=True,
            text=True,
        )
        return job, [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]

    return run


@pytest.mark.timeout(300)
@pytest.mark.parametrize("venv, check", CHECKS, ids=[check for _, check in CHECKS])
def test_on_every_rank(outcome, venv, check):
    job, reports = outcome(venv)
    assert len(reports) == RANKS, job.stderr
    for rank, report in enumerate(reports):
        if failure := report.get(check, f"the job ended before this check:\n{job.stderr[-3000:]}"):
            pytest.fail(f"on rank {rank}, {failure}", pytrace=False)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("venv", MODULES)
def test_the_job_ends_cleanly(outcome, venv):
    job, _ = outcome(venv)
    assert job.returncode == 0, job.stderr[-3000:]
