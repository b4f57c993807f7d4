"""Importing this runs the server or the scheduler, as DMLC_ROLE says, until the job ends."""

import ctypes
import signal
import subprocess

from bpsr._current import setting
from bpsr._native import FOLDER, Error, Status

__all__: list[str] = []

_PROGRAMS = {"server": "bpsr-server", "scheduler": "bpsr-sched"}
_PR_SET_PDEATHSIG = 1


def _run() -> None:
    role = setting("DMLC_ROLE")
    program = _PROGRAMS.get(role)
    if program is None:
        raise Error(
            f"DMLC_ROLE is {role!r}; set it to server or scheduler before importing byteps.server",
            Status.CONFIG,
        )
    prctl = ctypes.CDLL(None).prctl
    # Launchers stop a role by killing this process, which must not leave the program running.
    status = subprocess.call(
        [FOLDER / program],
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM)),
    )
    if status != 0:
        raise SystemExit(status if status > 0 else 128 - status)


_run()
