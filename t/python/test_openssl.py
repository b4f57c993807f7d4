"""bpsr's use of OpenSSL and that of Python's ssl module, in one process."""

import os
import socket
import subprocess
import sys

import pytest

# Under this, the process's own OpenSSL has no algorithm at all, and would allow no TLS 1.3.
CRIPPLED = """
openssl_conf = start
[start]
alg_section = algorithms
ssl_conf = ssl
[algorithms]
default_properties = fips=yes
[ssl]
system_default = old
[old]
MaxProtocol = TLSv1.2
Options = AllowNoDHEKEX
"""
RANKS = """
import concurrent.futures, ctypes, sys, numpy

def works():
    import hashlib, ssl
    try:
        context = ssl.create_default_context()
        return hashlib.pbkdf2_hmac("sha256", b"a", b"b", 1), context.options, context.get_ciphers()
    except (ValueError, ssl.SSLError):
        return None

def run(rank):
    job = bpsr.Job(
        rank=rank, size=2, address=sys.argv[1], token="secret", settings={"DMLC_WORKER_ID": rank}
    )
    assert ctypes.CDLL("libcrypto.so.3").ERR_peek_error() == 0
    works()
    total = bpsr.push_pull(numpy.arange(3) + rank, average=False, group=job.group([0, 1]))
    assert total.tolist() == [1, 3, 5]
    return job

before = works() if sys.argv[2] == "first" else None
import bpsr
with concurrent.futures.ThreadPoolExecutor(2) as threads:
    jobs = list(threads.map(run, range(2)))
assert before in (None, works())
print("ssl works" if works() else "ssl is crippled")
"""


@pytest.mark.parametrize(
    ("ssl_comes", "configuration", "outcome"),
    [("first", "", "works"), ("last", "", "works"), ("last", CRIPPLED, "is crippled")],
    ids=["ssl-first", "bpsr-first", "crippled"],
)
def test_neither_affects_the_other(tmp_path, ssl_comes, configuration, outcome):
    """The ranks prove their token in TLS, and the process exits with its jobs still open."""
    (tmp_path / "openssl.cnf").write_text(configuration)
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        result = subprocess.run(
            [sys.executable, "-c", RANKS, f"127.0.0.1:{holder.getsockname()[1]}", ssl_comes],
            env=os.environ | {"OPENSSL_CONF": str(tmp_path / "openssl.cnf")},
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert (result.returncode, result.stdout) == (0, f"ssl {outcome}\n"), result.stderr
