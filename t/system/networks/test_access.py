"""Who gets into a job: which token a node has, and whom it admits without one."""

import base64
import contextlib
import ctypes
import json
import os
import pathlib
import platform
import secrets
import shutil
import socket
import stat
import subprocess
import sys
import tempfile

import pytest
from facts import check_names
from harness import NOBODY, UNPRIVILEGED, dialed_by_a_worker, wait_until
from hosts import Relay, ip, on, with_names
from processes import run

pytestmark = pytest.mark.skipif(UNPRIVILEGED, reason="these tests choose their own users")

DAEMONS, PORT = 2, 9000
NO_HOME = {"XDG_CONFIG_HOME": None, "HOME": "/proc/nobody"}
SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
# As under gVisor, or systemd's RestrictAddressFamilies.
FORBID_NETLINK = """
import ctypes, errno, os, socket, struct, sys
LOAD, JUMP_IF, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
steps = [(LOAD, 0, 0, 0), (JUMP_IF, 0, 3, int(sys.argv[1])), (LOAD, 0, 0, 16),
         (JUMP_IF, 0, 1, socket.AF_NETLINK), (RETURN, 0, 0, FAIL | errno.EAFNOSUPPORT),
         (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""


def token_file(job, config="config"):
    return job.folder / config / "bpsr/token"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def status(job, *flags, prefix=(), **variables):
    variables = {"XDG_CONFIG_HOME": job.folder / "config"} | variables
    command = [*prefix, job.build / "bpsr-status", "--json", "--interval", "10ms", *flags]
    return run(*command, status=None, bare=True, env=variables)


def add_workers(job, prefixes=((), ()), **variables):
    for rank, prefix in enumerate(prefixes):
        job.add_worker(prefix, RANK=rank, WORLD_SIZE=2, DMLC_WORKER_ID=rank, **variables)


def check_refused(job, *patterns, prefix=(), **variables):
    job.add_worker(prefix, RANK=1, WORLD_SIZE=2, DMLC_WORKER_ID=1, **variables)
    job.workers.pop().joined().check_failed("CONFIG", *patterns)


@pytest.fixture
def as_nobody(job):
    """Within it, the job's new processes are another user's."""
    if os.geteuid() != 0:
        pytest.skip("only root can run a process as another user")

    @contextlib.contextmanager
    def within():
        job.unprivileged = True
        yield
        job.unprivileged = False

    with tempfile.TemporaryDirectory() as name:
        copies = pathlib.Path(name)
        copies.chmod(0o755)
        (copies / "t/system").mkdir(parents=True)
        for program in ("bpsr-sched", "bpsr-server", "bpsr-status", "t/system/driver"):
            shutil.copy(job.build / program, copies / program)
        job.build = copies
        yield within


# ---- Beyond loopback ----


@pytest.mark.parametrize("embedded", [False, True], ids=["bpsr-sched", "embedded"])
def test_one_home_is_enough_and_another_needs_a_copy_of_the_file(lab, job, embedded):
    if embedded:
        job.settings |= {"MASTER_ADDR": lab.address(0), "MASTER_PORT": 29500}
    else:
        job.use_scheduler(2, 1, lab.address(DAEMONS), PORT)
        job.add_scheduler(on(lab, DAEMONS))
        job.add_server(on(lab, DAEMONS))
    job.settings["BPSR_LOG_LEVEL"] = "trace"
    job.add_worker(on(lab, 0), RANK=0, WORLD_SIZE=2, DMLC_WORKER_ID=0)
    ours, theirs = token_file(job), token_file(job, "elsewhere/.config")
    elsewhere = {"XDG_CONFIG_HOME": None, "HOME": job.folder / "elsewhere"}
    check_refused(job, "token differs", f"copy .* to {theirs}", prefix=on(lab, 1), **elsewhere)
    job.nodes[0].wait_to_say(f"warning: .*from {lab.address(1)} .*differs.* copy {ours}")
    assert (mode(ours), mode(ours.parent), os.listdir(ours.parent)) == (0o600, 0o700, ["token"])
    assert ours.read_text() != theirs.read_text()

    shutil.copyfile(ours, theirs)
    theirs.chmod(0o644)
    job.add_worker(on(lab, 1), RANK=1, WORLD_SIZE=2, DMLC_WORKER_ID=1, **elsewhere)
    job.assemble()
    job.check_it_works()
    assert mode(theirs) == 0o600
    assert not any(ours.read_text().strip() in node.said() for node in job.nodes)


def test_a_copy_that_comes_while_a_node_waits_is_used(lab, job):
    job.use_scheduler(2, 0, lab.address(DAEMONS), PORT)
    ours, theirs = token_file(job), token_file(job, "elsewhere")
    add_workers(job, [on(lab, 0), on(lab, 1)], XDG_CONFIG_HOME=job.folder / "elsewhere")
    for worker in job.workers:
        worker.wait_to_say("still trying")
    ours.parent.mkdir(parents=True)
    for file in (ours, theirs):
        file.write_text("the scheduler's")
    job.add_scheduler(on(lab, DAEMONS))
    job.assemble()
    job.check_it_works()


def test_a_job_that_never_assembles_says_whom_it_refused(job):
    job.use_scheduler(2, 0)
    job.add_scheduler(BPSR_TOKEN="right")
    (job.folder / "token").write_text("right")
    both = {"BPSR_TOKEN": "stale", "BPSR_TOKEN_FILE": job.folder / "token"}
    check_refused(job, "BPSR_TOKEN_FILE is not read", **both)
    job.scheduler.wait_to_say("dropped a connection")
    first = job.add_worker(RANK=0, WORLD_SIZE=2, BPSR_TOKEN="right", BPSR_JOIN_TIMEOUT=2)
    cause = r"refused 1\D+127.0.0.1\D*token differs"
    first.joined().check_failed("TIMEOUT", cause)


def test_what_root_makes_in_a_users_home_is_the_users(lab, job):
    home = job.folder / "home"
    home.mkdir()
    os.chown(home, NOBODY, NOBODY)
    job.use_scheduler(2, 0, lab.address(0), PORT)
    job.add_scheduler(on(lab, 0), XDG_CONFIG_HOME=None, HOME=home).wait_to_say("listening on")
    assert [path.stat().st_uid for path in home.rglob("*")] == [NOBODY] * 3


def test_nodes_and_observers_may_dial_a_public_scheduler_on_loopback(lab, job):
    job.use_scheduler(2, 1, "127.0.0.1", PORT)
    job.settings["BPSR_METRICS_PORT"] = 9400
    here = on(lab, 0)
    job.add_server(here)
    job.add_worker(here, DMLC_WORKER_ID=0)
    job.add_scheduler(here, DMLC_PS_ROOT_URI=None).wait_to_say(f"token.* {token_file(job)}")
    job.add_worker(on(lab, 1), DMLC_WORKER_ID=1, DMLC_PS_ROOT_URI=lab.address(0))
    job.assemble()
    assert not job.scheduler.warnings()
    (everywhere,) = {host for host, _ in job.scheduler.listening()}
    assert everywhere in ("::", "0.0.0.0")

    absent = job.folder / "absent"
    for result in (
        status(job, prefix=here, XDG_CONFIG_HOME=absent),
        status(job, "--pid", job.workers[0].pid, prefix=here, XDG_CONFIG_HOME=absent),
        status(job, "-S", "127.0.0.1", prefix=here),
        status(job, "-S", lab.address(0), prefix=on(lab, 2)),
    ):
        assert (result.returncode, result.stderr) == (0, "")
        assert len(json.loads(result.stdout)["nodes"]) == 3
    result = status(job, "-S", lab.address(0), prefix=on(lab, 2), XDG_CONFIG_HOME=absent)
    assert result.returncode != 0 and f"{absent}/bpsr/token" in result.stderr
    assert not absent.exists()

    stranger = job.add_server(here, XDG_CONFIG_HOME=job.folder / "other")
    job.servers.pop()
    stranger.check_failed("token differs")
    job.check_it_works()


@pytest.mark.parametrize("embedded", [False, True], ids=["bpsr-sched", "embedded"])
def test_without_a_home_nothing_listens_or_dials_beyond_loopback(lab, job, embedded):
    job.settings |= NO_HOME
    cause = 'token file.*"/proc/nobody/.config/bpsr/token".*BPSR_TOKEN'
    if embedded:
        job.settings |= {"MASTER_ADDR": lab.address(0), "MASTER_PORT": 29500}
    else:
        job.use_scheduler(2, 0, lab.address(DAEMONS), PORT)
        job.add_scheduler(on(lab, DAEMONS)).check_failed(cause)
    add_workers(job, [on(lab, 0), on(lab, 1)])
    for worker in job.workers:
        worker.joined().check_failed("CONFIG", cause)
        assert not worker.listening()


def test_an_open_job_says_so_and_has_only_nodes_that_asked_for_it(lab, new_job):
    job = new_job()
    job.use_scheduler(2, 1, lab.address(DAEMONS), PORT)
    job.settings |= {"BPSR_OPEN": 1}
    job.add_scheduler(on(lab, DAEMONS))
    job.add_server(on(lab, DAEMONS), BPSR_LAUNCH_TOKEN="unwanted")
    add_workers(job, [on(lab, 0), on(lab, 1)])
    job.assemble()
    job.check_it_works()
    assert not token_file(job).parent.parent.exists()
    for node in job.nodes:
        (line,) = node.warnings()
        check_names(line, "BPSR_OPEN", r"anyone\D*198.18.0.")

    job = new_job()
    job.use_scheduler(2, 0, lab.address(0), PORT)
    job.add_scheduler(on(lab, 0), DMLC_PS_ROOT_URI=None, BPSR_OPEN=1)
    check_refused(job, "no token", "BPSR_OPEN", prefix=on(lab, 1))
    check_refused(job, "open to anyone.*BPSR_OPEN", prefix=on(lab, 0), DMLC_PS_ROOT_URI="127.0.0.1")


def test_the_metrics_are_served_only_at_the_schedulers_address(lab, job):
    ip(lab, 0, "address add 198.18.0.99/24 dev eth0")
    job.use_scheduler(2, 0, lab.address(0), PORT)
    job.add_scheduler(on(lab, 0), BPSR_METRICS_PORT=9400).wait_to_say("listening on")
    assert job.scheduler.listening() == [(lab.address(0), PORT), (lab.address(0), 9400)]


# ---- On loopback ----


@pytest.mark.parametrize("home", [{}, NO_HOME], ids=["home", "no-home"])
def test_a_job_on_loopback_needs_no_file(job, home):
    job.start(2, servers=1, **home)
    result = status(job, "-S", f"localhost:{job.settings['DMLC_PS_ROOT_PORT']}")
    assert (result.returncode, result.stderr) == (0, "")
    job.check_it_works()
    assert not (job.folder / "config").exists()
    assert not any(node.warnings() for node in job.nodes)


def test_nor_does_one_that_is_dialled_by_a_name_for_loopback(lab, job):
    names = job.folder / "hosts"
    names.write_text("127.0.0.1 localhost workstation\n")
    job.use_scheduler(2, 0, "workstation", PORT)
    job.add_scheduler(on(lab, 0), DMLC_PS_ROOT_URI="127.0.0.1")
    add_workers(job, [on(lab, 0) + with_names(names)] * 2)
    job.assemble()
    job.check_it_works()
    assert not (job.folder / "config").exists()


@pytest.fixture(params=["127.0.0.1", "::1", "127.0.0.1 without sock_diag", "::1 without sock_diag"])
def loopback(request, job):
    """Gives the prefix of the job's commands."""
    host, _, sandboxed = request.param.partition(" ")
    try:
        job.use_scheduler(2, 0, host)
    except OSError:
        pytest.skip(f"this machine lacks {host}")
    if sandboxed and platform.machine() not in SOCKET_CALL:
        pytest.skip("the number of the system call socket is unknown")
    if not sandboxed:
        return []
    return [sys.executable, "-S", "-c", FORBID_NETLINK, str(SOCKET_CALL[platform.machine()])]


@pytest.mark.parametrize("roots", [True, False], ids=["root's-job", "nobody's-job"])
def test_on_loopback_only_the_same_user_gets_in(job, as_nobody, loopback, roots):
    owner, stranger = contextlib.nullcontext, as_nobody
    if not roots:
        owner, stranger = stranger, owner
    with owner():
        job.add_scheduler(loopback)
    with stranger():
        check_refused(job, "another user.*BPSR_TOKEN", prefix=loopback)
    with owner():
        add_workers(job, [loopback] * 2)
    job.assemble()
    job.check_it_works()
    assert job.total("scheduler-0", "connections_dropped") == 1
    assert not (job.folder / "config").exists()


def test_a_node_gives_nothing_to_another_users_scheduler_that_would_have_it(job, as_nobody):
    job.use_scheduler(2, 0)
    with as_nobody():
        job.add_scheduler(BPSR_OPEN=1)
    check_refused(job, "another user")


def test_nor_does_a_scheduler_take_another_users_node_that_would_come(job, as_nobody):
    job.use_scheduler(2, 0)
    job.add_scheduler()
    with as_nobody():
        job.add_server(BPSR_OPEN=1)
    job.scheduler.wait_to_say("warning: dropped.*another user")


def test_users_who_share_a_token_may_meet_on_loopback(job, as_nobody):
    job.use_scheduler(2, 0)
    job.settings["BPSR_TOKEN"] = "ours"
    with as_nobody():
        job.add_scheduler()
    add_workers(job)
    job.assemble()
    job.check_it_works()


class NobodysRelay(Relay):
    def _connect(self, near, inner):
        socket.getaddrinfo(*inner)  # It imports a module, which that user may be unable to read.
        ctypes.CDLL(None).setfsuid(NOBODY)  # It is this thread's alone, and owns its new sockets.
        super()._connect(near, inner)


def test_what_passes_through_another_users_socket_is_encrypted(job):
    if os.geteuid() != 0:
        pytest.skip("only root can connect as another user")
    job.use_scheduler(2, 0)
    job.settings["BPSR_TOKEN"] = "ours"
    job.add_scheduler().wait_to_say("listening on")
    with NobodysRelay(("127.0.0.1", 0), job.scheduler.listening()[0]) as relay:
        add_workers(job, DMLC_PS_ROOT_PORT=relay.address[1])
        job.assemble()
        job.check_it_works()
    name = job.settings["BPSR_JOB_ID"].encode()
    assert [name in from_worker for from_worker, _ in relay.streams] == [False, False]


def test_root_observes_with_no_file_that_another_users_rank_names(job, as_nobody):
    job.use_scheduler(2, 0)
    job.add_scheduler(BPSR_TOKEN="known")
    named = job.build / "bpsr/token"
    for file in (named, token_file(job)):
        file.parent.mkdir(parents=True)
        file.write_text("known")
        file.chmod(0o644)
    named.parent.chmod(0o755)
    with as_nobody():
        add_workers(job, XDG_CONFIG_HOME=job.build)
    job.assemble()
    assert status(job, "--pid", job.workers[0].pid).returncode == 0
    assert mode(named) == 0o644


def test_where_a_user_namespace_makes_all_users_alike_the_token_tells_them_apart(job, as_nobody):
    unmapped = ["unshare", "--user"]
    if subprocess.run([*unmapped, "true"]).returncode != 0:
        pytest.skip("user namespaces are forbidden")
    job.use_scheduler(2, 0)
    job.add_scheduler(unmapped).wait_to_say("listening on")
    with as_nobody():
        home = {"XDG_CONFIG_HOME": "/proc/self/cwd/theirs"}
        check_refused(job, "token differs", **home)
    add_workers(job, [unmapped] * 2)
    job.assemble()
    job.check_it_works()


def test_an_abstract_socket_admits_no_other_user_even_with_the_token(job, new_job):
    if os.geteuid() != 0:
        pytest.skip("only root can connect as another user")
    other = new_job()
    other.settings |= {"BPSR_TOKEN": "ours", "BPSR_JOB_ID": job.settings["BPSR_JOB_ID"]}
    job.settings |= {"BPSR_TOKEN": "ours", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    first = job.add_worker(RANK=0, BPSR_LOG_LEVEL="info")
    first.wait_to_say("joining")
    rows = map(str.split, pathlib.Path("/proc/net/unix").read_text().splitlines())
    own = first.descriptors()
    (name,) = {row[7] for row in rows if len(row) > 7 and f"socket:[{row[6]}]" in own}
    with dialed_by_a_worker(other) as theirs, socket.socket(socket.AF_UNIX) as passed_on:
        os.seteuid(NOBODY)
        try:
            wait_until(lambda: passed_on.connect_ex("\0" + name[1:]) == 0, "the listener")
        finally:
            os.seteuid(0)
        passed_on.sendall(theirs.recv(4096))
        first.wait_to_say("dropped.*another user")
    job.add_worker(RANK=1)
    job.assemble([0, 0])
    job.check_it_works()


# ---- Which token ----


def test_the_order_of_tokens(job):
    job.use_scheduler(2, 0)
    job.add_scheduler(BPSR_TOKEN="right", BPSR_OPEN=1).wait_to_say("listening on")
    token_file(job).parent.mkdir(parents=True)
    file = job.folder / "token"
    order = ["BPSR_TOKEN", "BPSR_TOKEN_FILE", "BPSR_LAUNCH_TOKEN", "default"]
    for place, first in enumerate(order):
        for best, rest in (("right", "wrong"), ("wrong", "right")):
            given = dict.fromkeys(order[place:], rest) | {first: best}
            token_file(job).write_text(given.pop("default"))
            token_file(job).chmod(0o600)
            if "BPSR_TOKEN_FILE" in given:
                file.write_text(given["BPSR_TOKEN_FILE"])
                given["BPSR_TOKEN_FILE"] = file
            result = status(job, "-S", f"127.0.0.1:{job.settings['DMLC_PS_ROOT_PORT']}", **given)
            assert ("token differs" in result.stderr) == (best == "wrong"), first
            assert (result.returncode == 0) == (best == "right"), first


def test_a_token_is_the_same_however_it_was_saved(job):
    text = base64.encodebytes(secrets.token_bytes(300)).decode()
    job.use_scheduler(2, 0)
    job.add_scheduler(BPSR_TOKEN=text).wait_to_say("listening on")
    windows = text.replace("\n", "\r\n")
    forms = [text.encode(), text.replace("\n", "").encode(), f' "{text.strip()}" \n\n\n'.encode()]
    forms += [windows.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")]
    forms += [f"\u200b{text}\u00a0\x1a".encode()]
    address = f"127.0.0.1:{job.settings['DMLC_PS_ROOT_PORT']}"
    for form in forms:
        (job.folder / "token").write_bytes(form)
        result = status(job, "-S", address, "-t", job.folder / "token")
        assert (result.returncode, result.stderr) == (0, ""), form
    (job.folder / "token").write_text(text[:-4])
    assert "token differs" in status(job, "-S", address, "-t", job.folder / "token").stderr


@pytest.mark.parametrize("theirs", [".config", ".config/bpsr", ".config/bpsr/token"])
def test_a_token_that_another_user_left_in_a_shared_home_is_refused(job, theirs):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    job.use_scheduler(2, 0)
    job.add_scheduler(BPSR_TOKEN="known")
    home = job.folder / "home"
    (home / ".config/bpsr").mkdir(parents=True)
    (home / ".config/bpsr/token").write_text("known")
    os.chown(home / theirs, NOBODY, NOBODY)
    home.chmod(0o1777)
    check_refused(job, "another user", XDG_CONFIG_HOME=None, HOME=home)
    # As when a container's root is lent a user's folder.
    home.chmod(0o755)
    add_workers(job, XDG_CONFIG_HOME=None, HOME=home)
    job.assemble()
    job.check_it_works()
