"""Changes to a lab's hosts, and a relay that stands in for a NAT gateway."""

import concurrent.futures
import contextlib
import ctypes
import socket
import subprocess
import threading

CLONE_NEWNET = 0x40000000
EVERY_PROTOCOL, SO_RCVBUFFORCE = 3, 33
# A prefix, for root. Loopback is encrypted between processes that have different host names.
RENAMED = ["unshare", "--uts", "sh", "-c", 'hostname "node$$" && exec "$@"', "sh"]


def on(lab, host):
    """The prefix of a command that is to run there."""
    return lab.command(host, [])


def ip(lab, host, *lines):
    for line in lines:
        subprocess.run(lab.command(host, ["ip", *line.split()]), check=True)


def block(lab, source, target, how):
    address = lab.address(target)
    lines = {
        "refused": f"route add prohibit {address}",
        "silent": f"neighbour replace {address} lladdr 02:00:00:00:00:01 dev eth0",
    }
    ip(lab, source, lines[how])


def with_names(path):
    """The prefix of a command whose /etc/hosts is the file at path."""
    return ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', path]


def enter(namespace):
    """Moves this thread to a host of a lab."""
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0


def packet_socket(namespace):
    """It keeps the first megabytes that cross a lab host's link."""

    def open_there():
        enter(namespace)
        packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL))
        packets.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20)
        packets.bind(("eth0", 0))
        packets.setblocking(False)
        return packets

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(open_there).result()


class Relay:
    """Forwards connections from one address to another, and keeps what passed.

    With a namespace, it is on that host of a lab. edit(connection, direction, offset, data) gives
    what to forward in place of data; direction 0 is from the dialer.
    """

    def __init__(self, outer, inner, namespace=None, edit=None):
        self.streams = []  # For each connection, what the dialer sent and what it was sent.
        self._sockets = []
        self._edit = edit or (lambda *call: call[-1])
        ready = threading.Event()
        arguments = (outer, inner, namespace, ready)
        self._thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
        self._thread.start()
        assert ready.wait(60)
        self.address = self._sockets[0].getsockname()

    def _serve(self, outer, inner, namespace, ready):
        if namespace is not None:
            enter(namespace)
        listener = socket.create_server(outer)
        self._sockets.append(listener)
        ready.set()
        with contextlib.suppress(OSError):
            while True:
                self._connect(listener.accept()[0], inner)

    def _connect(self, near, inner):
        try:
            far = socket.create_connection(inner)
        except OSError:
            near.close()
            return
        self._sockets += [near, far]
        self.streams.append((bytearray(), bytearray()))
        for direction, ends in enumerate([(near, far), (far, near)]):
            arguments = (len(self.streams) - 1, direction, *ends)
            threading.Thread(target=self._carry, args=arguments, daemon=True).start()

    def _carry(self, connection, direction, source, sink):
        record = self.streams[connection][direction]
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                sink.sendall(self._edit(connection, direction, len(record) - len(data), data))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def reset(self):
        """Ends the connections, as a gateway does that has forgotten them."""
        for each in self._sockets[1:]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets[0].shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.reset()
        for each in self._sockets:
            each.close()
