"""Pythons that start at once, where importing a framework would take each process seconds."""

import contextlib
import pathlib
import shlex
import subprocess
import sys
import tempfile

import processes

HERE = pathlib.Path(__file__).resolve().parent
TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@contextlib.contextmanager
def python_with(*modules):
    """Gives a program that takes `[-u] (SCRIPT | -m MODULE) ARGUMENT...` as python does.

    It runs in this process's network namespace, wherever it is started.
    """
    # Not pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, processes.Processes() as started:
        address, program = f"{folder}/socket", pathlib.Path(folder, "python")
        client = shlex.join([sys.executable, "-IS", str(HERE / "client.py"), address])
        program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        program.chmod(0o755)
        command = [sys.executable, HERE / "server.py", address, *modules]
        server = started.spawn(*command, env=VARIABLES, stdout=subprocess.PIPE)
        assert b"ready\n" in server.process.stdout, server.said()
        yield program
        server.finish()


def run(folder, command, **variables):
    """A job that may use Gloo, on loopback. It must succeed. Gives all that it printed."""
    options = {"cwd": folder, "env": VARIABLES | variables, "stderr": subprocess.STDOUT}
    return processes.run(*command, seconds=None, **options).stdout


def torchrun(python, folder, *arguments, ranks=2, **variables):
    command = [python, *TORCHRUN, f"--nproc-per-node={ranks}", *arguments]
    return run(folder, command, PYTHON_EXEC=str(python), **variables)
