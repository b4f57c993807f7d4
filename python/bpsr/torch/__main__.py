"""Runs a script with all its process groups on bpsr, whichever backend they name."""

import os
import runpy
import sys

from ._backend._takeover import take_over

_USAGE = "usage: torchrun [option ...] -m bpsr.torch (script.py | -m module) [argument ...]"


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n{__doc__}")
        return
    is_module = arguments[:1] == ["-m"]
    command = arguments[is_module:]
    if not command or command[0].startswith("-"):
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    target = command[0]
    if not is_module and not os.path.exists(target):
        print(f"bpsr.torch: there is no script {target}\n{_USAGE}", file=sys.stderr)
        sys.exit(2)
    sys.argv[:] = command
    take_over()
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    # As `python script.py` would have it, so that the script finds the modules beside it.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
