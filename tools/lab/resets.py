"""Resets the connections of a process that this one has started, as a middlebox would."""

import contextlib
import ctypes
import errno
import os
import socket

PIDFD_GETFD = 438
UNSPECIFIED_ADDRESS = bytes(16)


def _is_tcp_connection(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        opened = socket.socket(fileno=descriptor)
        try:
            return opened.proto == socket.IPPROTO_TCP and bool(opened.getpeername())
        finally:
            opened.detach()
    return False


def reset_connections(pid: int) -> int:
    """Gives how many there were. Both ends of each meet a reset."""
    libc, count = ctypes.CDLL(None, use_errno=True), 0
    with os.fdopen(os.pidfd_open(pid)) as process:
        for number in os.listdir(f"/proc/{pid}/fd"):
            copy = libc.syscall(PIDFD_GETFD, process.fileno(), int(number), 0)
            if copy >= 0:
                if _is_tcp_connection(copy):
                    count += libc.connect(copy, UNSPECIFIED_ADDRESS, len(UNSPECIFIED_ADDRESS)) == 0
                os.close(copy)
            elif (error := ctypes.get_errno()) != errno.EBADF:
                raise OSError(error, os.strerror(error))
    return count
