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


def test_importing_the_server_without_its_role_says_what_to_set() -> None:
    result = subprocess.run(SERVE, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "set it to server or scheduler" in result.stderr


def test_importing_the_server_exits_with_the_programs_failure() -> None:
    variables = os.environ | {"DMLC_ROLE": "server", "DMLC_PS_ROOT_PORT": "many"}
    result = subprocess.run(SERVE, env=variables, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "DMLC_PS_ROOT_PORT" in result.stderr
