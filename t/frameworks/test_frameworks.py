"""The bindings on two ranks. Importing a framework is slow, so one job makes all of its checks."""

import functools
import json
import os
import pathlib
import re

import processes
import pytest

HERE = pathlib.Path(__file__).resolve().parent
RANKS = 2
MODULES = {
    "tensorflow": ("of_tensorflow", "of_keras", "of_strategy", "of_tensorflow_state", "of_jax"),
    "mxnet": ("of_mxnet", "of_mxnet_state"),
}
CHECKS = [
    (venv, f"{module}.{name}")
    for venv, modules in MODULES.items()
    for module in modules
    for name in re.findall(r"^def check_(\w+)", (HERE / f"checks/{module}.py").read_text(), re.M)
]


def launch(venv, folder, *arguments):
    bin = HERE.parents[1] / f"build/venv-{venv}/bin"
    variables = {name: None for name in os.environ if name.startswith("KERAS_")}
    launcher = [bin / "bpsr-run", "-n", str(RANKS), "--op-timeout=60", "--peer-timeout=60"]
    # So few threads that operations which wait for one another would soon have them all.
    variables.update(KERAS_HOME=str(folder), OMP_NUM_THREADS="1", TF_NUM_INTEROP_THREADS="2")
    command = ["timeout", "280", *launcher, bin / "python", *arguments]
    return processes.run(*command, status=None, seconds=None, cwd=folder, env=variables)


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    chosen = [
        (item.callspec.params["venv"], item.callspec.params["check"])
        for item in request.session.items
        if item.originalname == "test_on_every_rank"
    ]

    @functools.cache
    def run(venv):
        folder = tmp_path_factory.mktemp(venv)
        checks = [check for where, check in chosen if where == venv]
        job = launch(venv, folder, HERE / "checks/main.py", *checks)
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
    """Its checks have read all the failures that they caused."""
    job, _ = outcome(venv)
    assert job.returncode == 0, job.stderr[-3000:]


# Each ends with two calls in flight: one that its peer counts on, and one whose sizes differ.
ENDINGS = {
    "tensorflow": """
import bpsr.jax as bj, jax, jax.numpy as jnp
bj.init()
slow = jax.jit(lambda x: jnp.sin(x @ x @ x).sum(0))
calls = [jax.jit(bj.push_pull).lower(jnp.ones(900 + n)).compile() for n in (0, bj.rank())]
inputs = [jnp.ones((900 + n,) * 2) for n in (0, bj.rank())]
jax.block_until_ready(list(map(slow, inputs)))
results = [call(slow(x)) for call, x in zip(calls, inputs)]
""",
    "mxnet": """
import byteps.mxnet as bps, mxnet as mx
bps.init()
results = [mx.nd.ones(900 + n) for n in (0, bps.rank())]
for number, each in enumerate(results):
    bps.byteps_push_pull(each, name=str(number))
""",
}


@pytest.mark.parametrize("venv", ENDINGS, ids=["jax", "mxnet"])
def test_a_failure_that_nobody_reads_makes_the_status_1(venv, tmp_path):
    job = launch(venv, tmp_path, "-c", ENDINGS[venv])
    assert job.returncode == 1, job.stderr
    assert re.search("nobody read: .*900.*901", job.stderr), job.stderr
