"""Pythons that start at once, where importing a framework would take each process seconds."""

import contextlib
import os
import pathlib
import shlex
import subprocess
import sys
import tempfile

HERE = pathlib.Path(__file__).resolve().parent
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@contextlib.contextmanager
def python_with(*modules):
    """Gives a program that takes `[-u] (SCRIPT | -m MODULE) ARGUMENT...` as python does.

    It runs in this process's network namespace, wherever it is started.
    """
    # Not pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        address, program = f"{folder}/socket", pathlib.Path(folder, "python")
        client = shlex.join([sys.executable, "-IS", str(HERE / "client.py"), address])
        program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        program.chmod(0o755)
        with subprocess.Popen(
            [sys.executable, HERE / "server.py", address, *modules],
            env=os.environ | VARIABLES,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as server:
            assert b"ready\n" in server.stdout
            yield program


def run(folder, command, **variables):
    """Gives all that the command printed. It must succeed."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | VARIABLES | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            printed, _ = process.communicate()
        finally:
            # Not a kill, which would leave torchrun's ranks running.
            process.terminate()
    assert process.returncode == 0, printed
    return printed


def torchrun(python, folder, *arguments, **variables):
    """On two ranks."""
    return run(folder, [python, *TORCHRUN, *arguments], PYTHON_EXEC=str(python), **variables)
