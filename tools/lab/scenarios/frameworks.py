"""The scenarios that exchange gradients through TensorFlow, Keras, JAX and MXNet."""

import dataclasses
import statistics
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

from lab.job import run_job
from lab.prepare import ROOT, SetupError
from lab.scenario import Figure, Outcome, Scenario, Setup, show_seconds
from lab.scenarios import tensors
from lab.work import ELEMENT_BYTES, Cluster, limit_seconds

CLUSTER = Cluster(4, 4)
# In the order of the layers, in which a framework lists them.
COUNTS = tensors.gradient_counts("resnet-50")[::-1]
LEAST_SHARE = 85


@cache
def _install() -> None:
    # Standard output is the report's.
    command = [str(ROOT / "t/frameworks/run"), "--install"]
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
        raise SetupError("the frameworks could not be installed; mend what it says above")


def exchange(setup: Setup, framework: str, venv: str) -> Outcome:
    """The ranks run the wheel in that environment, whatever --python and --build say."""
    _install()
    cluster = dataclasses.replace(CLUSTER, rate=setup.rate)
    work = tensors.tensor_list(setup.size, COUNTS)
    with tempfile.TemporaryDirectory(prefix="bpsr-work-") as folder, cluster.lab() as lab:
        plan = setup.plan(
            cluster.machines,
            cluster.servers,
            framework,
            str(work.write_counts(Path(folder))),
            *setup.rounds,
            PYTHONPATH=str(ROOT / "tools"),
            PYTHONPYCACHEPREFIX=str(ROOT / "build/pycache"),
            OMP_NUM_THREADS="1",
            KERAS_HOME=folder,
        )
        script = (str(ROOT / f"build/venv-{venv}/bin/python"), "-m", "lab.ranks.exchange")
        with run_job(dataclasses.replace(plan, script=script), lab) as job:
            bench = job.finish()
    seconds, limit = bench["seconds"], limit_seconds(cluster, work)
    assert limit is not None
    median = statistics.median(seconds)
    spread = f"{show_seconds(min(seconds))} to {show_seconds(max(seconds))}"
    detail = f"{show_seconds(median)} ({spread}), limit {show_seconds(limit)}; {bench['version']}"
    share = Figure("share of the limit", 100 * limit / median, ">=", LEAST_SHARE, "%", detail)
    return Outcome([share], bench, limit_seconds=limit)


def _scenario(call: str, framework: str, venv: str = "tensorflow") -> Scenario:
    return Scenario(
        f"as resnet-50, through {call}",
        partial(exchange, framework=framework, venv=venv),
        size=sum(COUNTS) * ELEMENT_BYTES,
        warm_up=2,
    )


FRAMEWORK_SCENARIOS = {
    "tensorflow": _scenario("DistributedGradientTape, in tf.function", "tensorflow"),
    "keras": _scenario("Keras's DistributedOptimizer, in tf.function", "keras"),
    "mxnet": _scenario("MXNet's DistributedTrainer", "mxnet", "mxnet"),
    "jax": _scenario("bpsr.jax, in jax.jit", "jax"),
}
