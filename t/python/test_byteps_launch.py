"""A job started as BytePS's are: by variables, with `import byteps.server` for the other roles."""

import contextlib
import os
import pathlib
import re
import socket
import subprocess
import sys

EXAMPLE = pathlib.Path(__file__).resolve().parents[2] / "examples" / "torch_byteps.py"
SERVE = [sys.executable, "-c", "import sys, byteps.server; print('torch' in sys.modules)"]


def test_the_example_trains_through_a_scheduler_and_a_server(
    bpsr_run: pathlib.Path, torch_python: pathlib.Path
) -> None:
    with contextlib.ExitStack() as stack:
        # Bound but not listening, it keeps the port for the scheduler.
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        common = os.environ | {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(reserved.getsockname()[1]),
            "DMLC_NUM_WORKER": "2",
            "DMLC_NUM_SERVER": "1",
            "NVIDIA_VISIBLE_DEVICES": "0",
            "OMP_NUM_THREADS": "1",
            "BPSR_PEER_TIMEOUT": "60",
        }

        def start(command: list[str], **variables: str) -> subprocess.Popen[str]:
            process = stack.enter_context(
                subprocess.Popen(command, env=common | variables, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.terminate)
            return process

        train = [str(bpsr_run), str(torch_python), str(EXAMPLE)]
        processes = [start(train, DMLC_ROLE="worker", DMLC_WORKER_ID=str(n)) for n in range(2)]
        processes += [start(SERVE, DMLC_ROLE=role) for role in ("scheduler", "server")]
        outputs = [process.communicate(timeout=150)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", outputs[0])]
    assert losses[-1] < losses[0] / 2
    assert outputs[2:] == ["False\n"] * 2


def test_cross_rank_on_machines_with_different_numbers_of_ranks(bpsr_run, torch_python, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import byteps.torch as b; b.init()\n"
        "print('place', b.rank(), b.cross_rank(), b.cross_size())"
    )
    with contextlib.ExitStack() as stack:
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        common = os.environ | {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(reserved.getsockname()[1]),
            "DMLC_NUM_WORKER": "2",
            "DMLC_NUM_SERVER": "0",
            "BPSR_PEER_TIMEOUT": "60",
        }
        train = [bpsr_run, torch_python, script]
        worker = {"DMLC_ROLE": "worker"}
        processes = []
        for command, variables in [
            (SERVE, {"DMLC_ROLE": "scheduler"}),
            (train, worker | {"DMLC_WORKER_ID": "0", "NVIDIA_VISIBLE_DEVICES": "0,1"}),
            (train, worker | {"DMLC_WORKER_ID": "1", "NVIDIA_VISIBLE_DEVICES": "0"}),
        ]:
            process = subprocess.Popen(
                command, env=common | variables, stdout=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        output = "".join(process.communicate(timeout=150)[0] for process in processes)
    assert sorted(re.findall(r"place (.*)", output)) == ["0 0 2", "1 0 2", "2 1 2"]


def test_importing_the_server_without_its_role_says_what_to_set() -> None:
    result = subprocess.run(SERVE, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "set it to server or scheduler" in result.stderr


def test_importing_the_server_exits_with_the_programs_failure() -> None:
    variables = os.environ | {"DMLC_ROLE": "server", "DMLC_PS_ROOT_PORT": "many"}
    result = subprocess.run(SERVE, env=variables, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "DMLC_PS_ROOT_PORT" in result.stderr
