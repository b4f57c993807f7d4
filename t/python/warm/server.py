"""Usage: server.py SOCKET MODULE...  Imports the modules once, and forks a Python for each client.

A child takes its client's arguments, environment, folder and standard streams, and ends as any
Python program does. It is sent SIGTERM if the client goes away. The server ends with its input.
"""

import contextlib
import ctypes
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys

PR_SET_PDEATHSIG = 1


def serve(path):
    """Returns only in a child, with its client's request and streams."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    print("ready", flush=True)
    clients, ends = {}, {}
    while (ready := select.select([listener, *clients, *ends, 0], [], [])[0][0]) != 0:
        if ready is listener:
            client, _ = listener.accept()
            request, streams, _, _ = socket.recv_fds(client, 1 << 20, 3)
            if (child := os.fork()) == 0:
                for each in (listener, client, *(each for _, each in ends.values())):
                    each.close()
                for end in ends:
                    os.close(end)
                return marshal.loads(request), streams
            for stream in streams:
                os.close(stream)
            clients[client], ends[os.pidfd_open(child)] = child, (child, client)
        elif ready in clients:
            os.kill(clients.pop(ready), signal.SIGTERM)
        else:
            child, client = ends.pop(ready)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if clients.pop(client, None):
                with contextlib.suppress(OSError):
                    client.send(marshal.dumps(status))
            client.close()
            os.close(ready)
    sys.exit(0)


def become(request, streams):
    arguments, environment, folder = request
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    if arguments[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        del arguments[0]
    if arguments[0] == "-m":
        sys.argv[:], sys.path[0] = arguments[1:], folder
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


# It is slow to load, of no use on a CPU, and reports frozen objects as leaks.
sys.modules["triton"] = None
gc.disable()
for name in sys.argv[2:]:
    module, _, member = name.partition(":")
    # Some packages load their members lazily.
    getattr(importlib.import_module(module), member or "__name__")
# Otherwise each child spends a second at exit collecting these modules.
gc.freeze()
gc.enable()
assert "bpsr" not in sys.modules
become(*serve(sys.argv[1]))
