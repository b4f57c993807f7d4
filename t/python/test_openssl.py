"""bpsr's use of OpenSSL and that of Python's ssl module, in one process."""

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
def test_neither_affects_the_other(processes, tmp_path, ssl_comes, configuration, outcome):
    """The ranks prove their token in TLS, and the process exits with its jobs still open."""
    (tmp_path / "openssl.cnf").write_text(configuration)
    command = [sys.executable, "-c", RANKS, f"127.0.0.1:{processes.reserve_port()}", ssl_comes]
    ranks = processes.spawn(*command, env={"OPENSSL_CONF": tmp_path / "openssl.cnf"})
    assert ranks.finish(seconds=120).stdout == f"ssl {outcome}\n"
