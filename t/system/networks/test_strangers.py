"""Connections that are not of the job, and the token that tells them apart."""

import contextlib
import os
import pathlib
import secrets
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import tempfile

import pytest
from facts import check_names
from harness import DEADLINE_SECONDS, dialed_by_a_worker, wait_until
from hosts import Relay
from operations import MIB
from processes import run

PROTOCOL, GREETING_BYTES = 3, 80
HAS_TOKEN, ENCRYPTS = 1, 2
ASKS, ACCEPTS = 0, 1
ZEROMQ_SIGNATURE = b"\xff" + bytes(7) + b"\x01\x7f"
PING, APPLY = 1, 48


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(4096):
            received += more
    return received


def read_exactly(connection, count):
    with connection.makefile("rb", buffering=0) as stream:
        received = b""
        while len(received) < count and (more := stream.read(count - len(received))):
            received += more
    assert len(received) == count
    return received


def frame(kind, length=0):
    return struct.pack("<II40x", kind, length)


def scheduler_address(job):
    job.scheduler.wait_to_say("listening on")
    return job.scheduler.listening()[0]


def start_the_rest(job, **variables):
    job.add_server(**variables)
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine, **variables)
    job.assemble()


def test_a_ps_lite_node_is_told_apart_by_its_signature_and_the_job_goes_on(job):
    job.use_scheduler(machines=2, servers=1)
    job.add_scheduler()
    with socket.create_connection(scheduler_address(job), DEADLINE_SECONDS) as old:
        old.sendall(ZEROMQ_SIGNATURE)
        read_to_end(old)
    job.scheduler.wait_to_say("ps-lite.*all roles.*bpsr")
    start_the_rest(job)
    job.check_it_works()


def test_a_worker_that_dials_ps_lite_says_so(job):
    with dialed_by_a_worker(job) as connection:
        connection.sendall(ZEROMQ_SIGNATURE)
        job.workers[0].joined().check_failed("CONFIG", "ps-lite.*all roles.*bpsr")


def test_another_protocol_version_is_refused_with_both_values_and_addresses(new_job):
    newer = b"bpsr" + struct.pack("<HH", 77, 0)
    job = new_job()
    with dialed_by_a_worker(job) as connection:
        connection.sendall(newer)
        ends = rf"at 127\.0\.0\.1:{connection.getsockname()[1]} from 127\.0\.0\.1"
        job.workers[0].joined().check_failed("CONFIG", ends, r"protocol 77\D*this node \d")
    job = new_job()
    job.use_scheduler(machines=2, servers=0)
    job.add_scheduler()
    host, port = scheduler_address(job)
    with socket.create_connection((host, port), source_address=("127.0.0.2", 0)) as connection:
        connection.sendall(newer)
        job.scheduler.wait_to_say(rf"from 127.0.0.2 to {host}:{port}: .*77\D*this node \d")


def test_a_node_of_the_first_protocol_hears_this_ones_version_at_either_end(new_job):
    """It sends a whole greeting at once, and judges by the first 8 bytes that it gets."""
    older = b"bpsr" + struct.pack("<HH", 1, 0) + bytes(56)
    ours = b"bpsr" + struct.pack("<H", PROTOCOL)
    versions = rf"protocol 1\D*this node {PROTOCOL}\D*install"
    job = new_job()
    with dialed_by_a_worker(job) as connection:
        connection.sendall(older)
        assert read_exactly(connection, 6) == ours
        job.workers[0].joined().check_failed("CONFIG", versions)
    job = new_job()
    job.use_scheduler(machines=2, servers=0)
    job.add_scheduler()
    with socket.create_connection(scheduler_address(job), DEADLINE_SECONDS) as connection:
        connection.sendall(older)
        assert read_exactly(connection, 6) == ours
    job.scheduler.wait_to_say(versions)


def greeting(flags, answer):
    return b"bpsr" + struct.pack("<HBB56xI12x", PROTOCOL, flags, answer, 5000)


def test_a_listener_with_a_certificate_in_place_of_the_token_is_told_nothing(job, tmp_path):
    if shutil.which("openssl") is None:
        pytest.skip("needs openssl")
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=bpsr -keyout key -out certificate"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    job.settings["BPSR_TOKEN"] = "secret"
    with dialed_by_a_worker(job) as connection:
        read_exactly(connection, GREETING_BYTES)
        connection.sendall(greeting(HAS_TOKEN | ENCRYPTS, ACCEPTS))
        with pytest.raises(ssl.SSLError, match="UNKNOWN_CA"):
            context.wrap_socket(connection, server_side=True)


def test_a_listener_that_only_echoes_is_no_scheduler(job):
    with dialed_by_a_worker(job) as connection:
        connection.sendall(read_exactly(connection, GREETING_BYTES))
        job.workers[0].joined().check_failed("CONFIG", "not a bpsr node")
        assert read_to_end(connection) == b""


def test_the_token_is_never_sent_or_logged_and_a_recording_is_of_no_use(job):
    token = secrets.token_hex(16)
    job.use_scheduler(machines=2, servers=1)
    job.settings |= {"BPSR_TOKEN": token, "BPSR_LOG_LEVEL": "trace"}
    job.add_scheduler()
    with Relay(("127.0.0.1", 0), scheduler_address(job)) as relay:
        start_the_rest(job, DMLC_PS_ROOT_PORT=relay.address[1])
        with socket.create_connection(scheduler_address(job), DEADLINE_SECONDS) as replay:
            replay.sendall(relay.streams[0][0])
            read_to_end(replay)
        job.scheduler.wait_to_say("TLS handshake failed")
        job.check_it_works()
    assert job.total("scheduler-0", "connections_dropped") == 1
    assert not any(token.encode() in stream for pair in relay.streams for stream in pair)
    assert not any(token in node.said() for node in job.nodes)


@pytest.mark.parametrize("program", ["bpsr-sched", "bpsr-server", "bpsr-run", "bpsr-bench"])
def test_the_token_is_not_in_the_printed_settings(build, tmp_path, program):
    token = secrets.token_hex(16)
    (tmp_path / "token").write_text(token)
    for variables in ({"BPSR_TOKEN": token}, {"BPSR_TOKEN_FILE": str(tmp_path / "token")}):
        result = run(build / program, "--print-config", bare=True, env=variables)
        assert "BPSR_TOKEN=(hidden)" in result.stdout + result.stderr
        assert token not in result.stdout + result.stderr


def test_the_launchers_token_is_in_no_argument_list(build):
    script = (
        "import os, pathlib\n"
        "parent = pathlib.Path(f'/proc/{os.getppid()}')\n"
        "children = (parent / 'task' / parent.name / 'children').read_text().split()\n"
        "family = [parent.name, *children]\n"
        "lines = [pathlib.Path(f'/proc/{pid}/cmdline').read_text() for pid in family]\n"
        "assert len(lines) == 4 and not any(os.environ['BPSR_TOKEN'] in each for each in lines)\n"
        "os.execv(os.environ['TRAINER'], ['trainer'])\n"
    )
    if not pathlib.Path(f"/proc/self/task/{os.getpid()}/children").exists():
        pytest.skip("this kernel doesn't list a process's children")
    variables = {"TRAINER": build / "t/system/trainer", "TRAINER_STEPS": 1}
    run(build / "bpsr-run", "-n", "1", "-s", "1", sys.executable, "-c", script, env=variables)


def test_a_crowd_of_idle_connections_takes_few_descriptors_and_no_processor(job, io):
    job.start(2, servers=1, BPSR_IO=io)
    job.check(job.make.push_pull(200_000))  # A fabric connects at its first message.
    with contextlib.ExitStack() as crowd:
        for node in job.nodes:
            before, (address,) = len(node.descriptors()), node.listening()
            for _ in range(150):
                crowd.enter_context(socket.create_connection(address, DEADLINE_SECONDS))
            wait_until(lambda n=node, b=before: len(n.descriptors()) >= b + 64, "the accepting")
            job.check(job.make.push_pull(1000))
            assert len(node.descriptors()) == before + 64
        job.check_it_works()
    assert job.total("scheduler-0", "turns") < 1500


@pytest.mark.slow
def test_slow_and_malformed_connections_are_dropped_and_take_no_rank(job):
    """Without a token, a stranger can pass the handshake."""
    job.use_scheduler(machines=2, servers=1)
    job.settings |= {"BPSR_OPEN": 1, "BPSR_ENCRYPT": 0}
    job.add_scheduler(BPSR_PEER_TIMEOUT=4)
    address = scheduler_address(job)
    with contextlib.ExitStack() as stack:
        silent, stalled, idle, huge, garbled = (
            stack.enter_context(socket.create_connection(address, DEADLINE_SECONDS))
            for _ in range(5)
        )
        stalled.sendall(greeting(0, ASKS)[:40])
        for connection in (idle, huge, garbled):
            shake_hands(connection)
        huge.sendall(frame(APPLY, 8 * MIB))
        garbled.sendall(frame(APPLY, 5) + b"hello")
        idle.settimeout(0.2)
        wait_until(lambda: is_hung_up_on(idle), "the end of a connection that only pings")
        for connection in (silent, stalled, huge, garbled):
            read_to_end(connection)
    start_the_rest(job)
    job.check_it_works()
    assert job.total("scheduler-0", "connections_dropped") == 5
    check_names(job.scheduler.said(), rf"kind {APPLY}\D+{8 * MIB}")


def shake_hands(connection):
    connection.sendall(greeting(0, ASKS))
    assert read_exactly(connection, GREETING_BYTES)[7] == ACCEPTS


def is_hung_up_on(connection):
    try:
        connection.sendall(frame(PING))
        return connection.recv(4096) == b""
    except TimeoutError:
        return False
    except ConnectionError:
        return True


@pytest.fixture
def as_nobody(build):
    """The prefix of a command, which runs a copy of it that the user nobody can reach."""
    if os.geteuid() != 0:
        pytest.skip("only root can run a process as another user")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        copy = shutil.copy(build / "t/system/trainer", folder)
        yield ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", copy]


def arenas_of(node):
    """The inodes of the shared memory that it has mapped."""
    rows = pathlib.Path(f"/proc/{node.pid}/maps").read_text().splitlines()
    return {row.split()[4] for row in rows if "memfd:bpsr" in row}


def test_ranks_of_one_user_on_the_machine_share_memory(job):
    job.start([0, 0])
    job.check(job.make.push_pull(MIB))
    assert arenas_of(job.workers[0]) & arenas_of(job.workers[1])
    job.finish()


def test_another_user_on_the_machine_shares_no_memory(as_nobody, job):
    job.use_scheduler(machines=1, servers=0)
    job.settings |= {"WORLD_SIZE": 2, "DMLC_WORKER_ID": 0, "BYTEPS_FORCE_DISTRIBUTED": 1}
    job.settings["BPSR_TOKEN"] = "shared by two users"
    job.add_scheduler()
    ranks = [job.add_trainer(RANK=0), job.add_trainer(as_nobody, RANK=1)]
    for rank in ranks:
        rank.wait_to_say("trainer: running")
    assert "can't share memory with" in ranks[0].said()
    # Each has tried to be its own relay too, and so may have an arena.
    assert not arenas_of(ranks[0]) & arenas_of(ranks[1])
