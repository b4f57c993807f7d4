#!python
"""Becomes one of bpsr's programs, which lie beside their libraries in the package."""

import importlib.util
import os
import signal
import sys

NAME = "@NAME@"

# Found and not imported, which would load NumPy.
package = importlib.util.find_spec("bpsr")
if package is None or package.origin is None:
    sys.exit(f"{NAME}: {sys.executable} has no package bpsr; install it again")
program = os.path.join(os.path.dirname(package.origin), "_built", NAME)

# Python ignores these signals and may set LC_CTYPE, and the program's children would inherit both.
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
try:
    with open("/proc/self/environ", "rb") as original:
        if b"\0LC_CTYPE=" not in b"\0" + original.read():
            os.environ.pop("LC_CTYPE", None)
except OSError:
    pass
os.execv(program, [program, *sys.argv[1:]])
