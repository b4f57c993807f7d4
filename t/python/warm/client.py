"""Usage: client.py SOCKET ARGUMENT...  Stands for the Python that server.py forks."""

import marshal
import os
import socket
import sys

connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
connection.connect(sys.argv[1])
request = marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd()))
socket.send_fds(connection, [request], [0, 1, 2])
status = marshal.loads(connection.recv(64))
sys.exit(status if status >= 0 else 128 - status)
