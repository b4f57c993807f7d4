"""The examples for DeepSpeed and Ray Train, against one process that trains on both ranks' data.

They run in namespaces of their own, which have only loopback and end with all their processes.
"""

import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile

import pytest
import torch
from torch import nn
from warm import run

HERE = pathlib.Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
STEPS, GRADIENT_BYTES = 21, 4 * (17 * 64 + 65 * 2)
STAGES = "0123"
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
# torch looks up the names of its peers' addresses, which would go to a name server.
SET_UP = """
echo 'hosts: files' > nsswitch.conf && mount --bind nsswitch.conf /etc/nsswitch.conf &&
PATH=$PATH:/usr/sbin:/sbin ip link set lo up && "$@"
"""
ISOLATED += ["sh", "-c", SET_UP, "-"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run_isolated(folder, *arguments, **variables):
    trial = subprocess.run([*ISOLATED, "true"], cwd=folder, capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"it needs a network namespace: {trial.stderr.strip()}")
    return run(folder, [*ISOLATED, sys.executable, *arguments], **variables)


def losses_of_one_process(optimizer_class, rate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = optimizer_class(model.parameters(), lr=rate)
    generators = [torch.Generator().manual_seed(1 + rank) for rank in range(2)]
    losses = []
    for _ in range(STEPS):
        batches = [torch.randn(32, 16, generator=each) for each in generators]
        both = [nn.functional.cross_entropy(model(x), (x.sum(dim=1) > 0).long()) for x in batches]
        optimizer.zero_grad()
        (sum(both) / 2).backward()
        optimizer.step()
        losses.append(both[0].item())
    return losses[::5]


def assert_trained_on_bpsr(folder, printed, expected):
    losses = [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", printed)]
    assert losses == pytest.approx(expected, abs=2e-4), printed
    cores = json.loads((folder / "rank-1.json").read_text())["cores"]
    pushed_bytes, board_calls = (
        sum(core[name] for core in cores) for name in ("pushed_bytes", "board_calls")
    )
    assert pushed_bytes >= STEPS * GRADIENT_BYTES // 2 or board_calls >= STEPS // 2


@pytest.fixture(scope="module")
def deepspeed_runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("deepspeed")
    folders = [home / stage for stage in STAGES]
    for folder in folders:
        folder.mkdir()
    command = ["-m", "libraries.with_deepspeed", EXAMPLES / "torch_deepspeed.py", *folders]
    path = os.pathsep.join([str(HERE), os.environ["PYTHONPATH"]])
    run_isolated(home, *command, HOME=str(home), PYTHONPATH=path, DS_ACCELERATOR="cpu")
    return home


@pytest.mark.parametrize("stage", STAGES)
def test_deepspeed(deepspeed_runs, stage):
    folder, expected = deepspeed_runs / stage, losses_of_one_process(torch.optim.AdamW, 0.02)
    assert_trained_on_bpsr(folder, (folder / "printed").read_text(), expected)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch ignores backends' entry points")
def test_ray_train(tmp_path):
    # Without this file Ray asks three clouds' metadata services where it is, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Not pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        run_isolated(
            tmp_path,
            EXAMPLES / "torch_ray.py",
            HOME=str(tmp_path),
            RAY_TMPDIR=sockets,
            RAY_ADDRESS="local",
            RAY_USAGE_STATS_ENABLED="0",
            # On Linux too this means loopback, and no search for a route to a public address.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            # Where it finds a TPU, it asks Google's metadata service about that.
            RAY_OVERRIDE_RESOURCES='{"CPU": 2, "TPU": 0}',
            BPSR_COUNTERS_DIR=str(tmp_path),
        )
        # What Ray passes on to the driver comes twice, and may be cut short by its exit.
        logs = pathlib.Path(sockets).glob("ray/session_latest/logs/worker-*.out")
        printed = "".join(log.read_text() for log in logs)
    assert_trained_on_bpsr(tmp_path, printed, losses_of_one_process(torch.optim.SGD, 0.3))
