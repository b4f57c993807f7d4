"""A job started as BytePS's are: by variables, with `import byteps.server` for the other roles."""

import pathlib
import re
import sys

from facts import check_names
from processes import run

EXAMPLE = pathlib.Path(__file__).resolve().parents[2] / "examples" / "torch_byteps.py"
SERVE = [sys.executable, "-c", "import sys, byteps.server; print('torch' in sys.modules)"]


def test_the_example_trains_through_a_scheduler_and_a_server(processes, bpsr_run, torch_python):
    processes.use_scheduler(machines=2, servers=1)
    processes.settings |= {
        "NVIDIA_VISIBLE_DEVICES": 0,
        "OMP_NUM_THREADS": 1,
        "BPSR_PEER_TIMEOUT": 60,
    }
    for machine in range(2):
        worker = {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": machine}
        processes.spawn(bpsr_run, torch_python, EXAMPLE, env=worker)
    for role in ("scheduler", "server"):
        processes.spawn(*SERVE, env={"DMLC_ROLE": role})
    outputs = [node.finish(seconds=150).stdout for node in processes.nodes]
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", outputs[0])]
    assert losses[-1] < losses[0] / 2
    assert outputs[2:] == ["False\n"] * 2


def test_cross_rank_on_machines_with_different_numbers_of_ranks(
    processes, bpsr_run, torch_python, tmp_path
):
    (script := tmp_path / "script.py").write_text(
        "import byteps.torch as b; b.init()\n"
        "print('place', b.rank(), b.cross_rank(), b.cross_size())"
    )
    processes.use_scheduler(machines=2, servers=0)
    processes.settings["BPSR_PEER_TIMEOUT"] = 60
    processes.spawn(*SERVE, env={"DMLC_ROLE": "scheduler"})
    for machine, gpus in enumerate(["0,1", "0"]):
        worker = {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": machine, "NVIDIA_VISIBLE_DEVICES": gpus}
        processes.spawn(bpsr_run, torch_python, script, env=worker)
    output = "".join(node.finish(seconds=150).stdout for node in processes.nodes)
    assert sorted(re.findall(r"place (.*)", output)) == ["0 0 2", "1 0 2", "2 1 2"]


def test_importing_the_server_without_its_role_says_what_to_set():
    check_names(run(*SERVE, status=1).stderr, "DMLC_ROLE", "server or scheduler")


def test_importing_the_server_exits_with_the_programs_failure():
    variables = {"DMLC_ROLE": "server", "DMLC_PS_ROOT_PORT": "many"}
    assert "DMLC_PS_ROOT_PORT" in run(*SERVE, status=2, env=variables).stderr
