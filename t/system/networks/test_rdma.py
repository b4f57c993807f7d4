"""What is particular to lanes over libfabric. t/fabric/run runs this, and other suites too."""

import contextlib
import json
import os
import pathlib
import re
import resource
import secrets
import socket
import time

import numpy as np
import pytest
from harness import DEADLINE_SECONDS, over_rdma, wait_until
from hosts import RENAMED, on, packet_socket
from operations import MIB
from processes import run


@pytest.fixture(autouse=True)
def needs_rdma(build):
    if "#define BPSR_HAS_RDMA" not in (build / "config.h").read_text():
        pytest.skip("this build has no RDMA support; it needs libfabric-dev")


def use(job, provider, **settings):
    job.settings |= over_rdma(job.build, provider) | settings


def caught_signals(node):
    return re.search(r"SigCgt:\s*(\w+)", pathlib.Path(f"/proc/{node.pid}/status").read_text())[1]


def maps(node):
    return pathlib.Path(f"/proc/{node.pid}/maps").read_text()


def wake_ups(node):
    threads = pathlib.Path(f"/proc/{node.pid}/task").glob("*/status")
    return sum(int(re.search(r"\nvoluntary_ctxt_\w+:\s*(\d+)", t.read_text())[1]) for t in threads)


def test_a_device_carries_every_byte_by_its_rules(job, io):
    use(job, "double", BPSR_IO=io, BPSR_CORES=2, BPSR_LOG_LEVEL="info", BPSR_RDMA_DEVICE="double_1")
    job.start([0, 1, 1], servers=2, BPSR_EMBED_SERVER=0)
    make = job.make
    job.check(*(make.push_pull(count) for count in (0, 1, 2225, 70_001, MIB)))
    job.check(make.broadcast(MIB, 2), *(make.push_pull(3, name=f"{n}") for n in range(100)))
    job.finish()
    for senders in ("rank-*", "server-*"):
        assert job.total(senders, "rdma_bytes") > 2 * 4 * MIB
    assert "on double_1, and polls it" in job.servers[0].said()


@pytest.mark.parametrize(
    ("names", "near", "expected"),
    [(None, "23", "232"), (None, "", "012"), ("double_3,double_0,double_1", "12", "111")],
)
def test_a_machines_ranks_take_turns_at_the_devices_near_them(job, names, near, expected):
    if os.geteuid() != 0:
        pytest.skip("only root can give a process devices of its own in /sys")
    cpu = min(os.sched_getaffinity(0))
    for number in "0123":
        folder = job.folder / f"class/infiniband/double_{number}/device"
        folder.mkdir(parents=True)
        (folder / "local_cpulist").write_text(f"{cpu if number in near else cpu + 1}\n")
    placed = ["taskset", "-c", cpu, "unshare", "--mount", "sh", "-c"]
    placed += ['mount --bind class /sys/class && exec "$@"', "sh"]
    use(job, "double", BPSR_CORES=1, BPSR_LOG_LEVEL="info", BPSR_RDMA_DEVICE=names)
    job.use_scheduler(machines=2, servers=1)
    job.add_scheduler()
    job.add_server(BPSR_CORES=3)
    job.settings |= {"BYTEPS_LOCAL_SIZE": 3, "BPSR_EMBED_SERVER": 1}
    for rank in range(6):
        job.add_worker(placed, DMLC_WORKER_ID=rank // 3, BYTEPS_LOCAL_RANK=rank % 3)
    job.assemble([0, 0, 0, 1, 1, 1])
    job.check_it_works()
    chosen = [set(re.findall(r"on double_(\d)", worker.said())) for worker in job.workers]
    assert chosen == [{number} for number in 2 * expected]


@pytest.mark.parametrize("encrypts", [1, 0])
def test_a_tensor_is_readable_on_the_fabric_only_without_the_cipher(lab, job, encrypts):
    mark = b"a tensor's bytes"
    values = np.frombuffer(mark * 10_000, np.uint8)
    use(job, "tcp", BPSR_ENCRYPT=encrypts, MASTER_ADDR=lab.address(0), BPSR_PORT=9000)
    for host in range(2):
        job.add_worker(on(lab, host), RANK=host, WORLD_SIZE=2)
    job.assemble()
    seen = b""
    with packet_socket(lab.namespace(1)) as packets, contextlib.suppress(BlockingIOError):
        job.check(job.make.broadcast(len(values), 0, "uint8", values=[values, 0 * values]))
        while True:
            seen += packets.recv(1 << 17)
    job.finish()
    assert len(seen) > len(values) and job.total("*", "rdma_bytes") > len(values)
    assert (mark in seen) == (not encrypts)


def test_encrypted_messages_may_come_out_of_order(job):
    if os.geteuid() != 0:
        pytest.skip("only root can give a process a host name")
    use(job, "double", BPSR_CORES=2)
    job.start(2, servers=1, prefix=RENAMED)
    job.check(*(job.make.push_pull(count) for count in (1, 70_001, MIB)))
    job.finish()


@pytest.mark.parametrize("provider", ["tcp", "double"])
def test_the_host_keeps_its_signals_and_listens_only_on_loopback(new_job, provider):
    plain, job = new_job(), new_job()
    plain.settings["DMLC_ENABLE_RDMA"] = None
    use(job, provider)
    for each in (plain, job):
        each.start(2, embedded=True, BPSR_CORES=1)
        each.check(each.make.push_pull(100_000))
    for without, worker in zip(plain.workers, job.workers, strict=True):
        assert "libfabric" in maps(worker)
        assert "libfabric" not in maps(without)
        assert ("because FI_PROVIDER names it" in worker.said()) == (provider == "tcp")
        assert caught_signals(worker) == caught_signals(without)
        assert {host for host, _, _ in worker.tcp_sockets()} == {"127.0.0.1"}
    for each in (plain, job):
        each.finish()
    assert plain.total("*", "rdma_bytes") == 0
    assert job.total("*", "rdma_bytes") >= 2 * 4 * 100_000


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "no RDMA device.*unset.*TCP"),
        ({"DMLC_ENABLE_RDMA": "IBVerbs"}, "no RDMA device"),
        ({"DMLC_ENABLE_RDMA": "zmq", "DMLC_ENABLE_UCX": 1}, "no RDMA device"),
        ({"FI_PROVIDER": "^tcp"}, r'no RDMA device.*FI_PROVIDER.*"\^tcp"'),
        ({"FI_PROVIDER": "verbs,tcpx"}, "no RDMA device.*FI_PROVIDER"),
        ({"FABRIC_DOUBLE": 1, "BPSR_RDMA_DEVICE": "mlx5_0"}, "are: double_0, .*, double_3$"),
        ({"FI_PROVIDER": "verbs;ofi_rxm"}, "FI_PROVIDER.*leave ofi_rxm out"),
        ({"LD_LIBRARY_PATH": "."}, "libfabric.so.1.*install"),
    ],
)
def test_without_a_device_a_node_fails_and_never_falls_back_to_software(job, settings, cause):
    (job.folder / "libfabric.so.1").write_text("not a library")
    use(job, "double", **{"FABRIC_DOUBLE": None} | settings)
    job.add_worker(RANK=0, WORLD_SIZE=1).joined().check_failed("CONFIG", cause)
    job.use_scheduler(1, 1)
    job.add_server().check_failed(cause)


def test_the_real_librarys_software_providers_are_not_taken_for_devices(job):
    if any(pathlib.Path("/sys/class/infiniband").glob("*")):
        pytest.skip("this machine has an RDMA device")
    use(job, "tcp", FI_PROVIDER=None)
    job.add_worker(RANK=0, WORLD_SIZE=1).joined().check_failed("CONFIG", "no RDMA device")


def test_nodes_must_agree_on_rdma_but_the_scheduler_needs_no_device(job):
    use(job, "double", BYTEPS_FORCE_DISTRIBUTED=1)
    job.use_scheduler(1, 1)
    job.add_scheduler(FABRIC_DOUBLE=None)
    job.add_server(DMLC_ENABLE_RDMA=0)
    cause = r"DMLC_ENABLE_RDMA\D*(0 .* 1|1 .* 0) "
    job.add_worker(DMLC_WORKER_ID=0).joined().check_failed("CONFIG", cause)
    for daemon in job.daemons:
        daemon.check_failed(cause)


def check_job_fails(job, status, *causes):
    for (reply,) in job.run([[call] for call in job.make.push_pull(MIB)]):
        reply.check_failed(status, *causes)
    assert len({reply.error for reply in job.shut_down()}) == 1


def check_start_fails(job, status, *causes):
    """Every link has carried a frame before bpsr_init returns."""
    replies = [worker.joined() for worker in job.workers]
    for reply in replies:
        reply.check_failed(status, *causes)
    assert len({reply.error for reply in replies}) == 1


def add_pair(job, prefix=(), **settings):
    """Two ranks without daemons. The arguments are for the second."""
    job.settings |= {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": job.reserve_port(), "BPSR_CORES": 1}
    job.add_worker(RANK=0, WORLD_SIZE=2, DMLC_WORKER_ID=0)
    job.add_worker(prefix, RANK=1, WORLD_SIZE=2, DMLC_WORKER_ID=1, **settings)


def start_pair(job, prefix=()):
    add_pair(job, prefix)
    job.assemble()


def test_nodes_must_agree_on_the_provider(job):
    use(job, "double")
    add_pair(job, **over_rdma(job.build, "tcp"))
    check_start_fails(job, "CONFIG", "efa", "tcp", "same FI_PROVIDER")


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        pytest.param("fabric-down", r"RDMA\D*3 s", marks=pytest.mark.slow),
        ("fabric-failing", "RDMA.*Input/output error"),
    ],
)
def test_a_broken_fabric_between_live_nodes_is_named(job, harm, cause):
    use(job, "double", BPSR_PEER_TIMEOUT=2 if harm == "fabric-down" else 150)
    start_pair(job)
    job.check(job.make.push_pull(MIB))
    (job.folder / harm).touch()
    check_job_fails(job, "PEER", "link.*both.*alive", cause)


def locking(kibibytes):
    """A prefix. Root would be exempt."""
    limit = ["prlimit", f"--memlock={kibibytes * 1024}"]
    return limit + ["setpriv", "--bounding-set=-ipc_lock"] * (os.geteuid() == 0)


def test_too_little_locked_memory_is_refused_with_an_amount_that_is_enough(new_job):
    refused, job = new_job(), new_job()
    for each in (refused, job):
        use(each, "double", BPSR_CORES=3, BYTEPS_FORCE_DISTRIBUTED=1)
    refused.use_scheduler(machines=4, servers=1)
    reply = refused.add_worker(locking(1024), DMLC_WORKER_ID=0).joined()
    reply.check_failed("RESOURCE", "only 1024 KiB", "ulimit -l")
    needed = int(re.search(r"needs (\d+) KiB", reply.error)[1])
    job.start(4, servers=1, prefix=locking(needed))
    job.check(job.make.push_pull(MIB))
    assert 0 < job.workers[0].memory("VmLck") < needed * 1024
    job.finish()


@pytest.mark.parametrize("poor", ["server", "rank"])
def test_locked_memory_is_checked_again_once_the_lanes_are_known(job, poor):
    """Its own variables show no other machine."""
    use(job, "double", BPSR_CORES=1, BYTEPS_FORCE_DISTRIBUTED=1)
    job.use_scheduler(machines=3, servers=1)
    few = {"DMLC_NUM_WORKER": None, "DMLC_NUM_SERVER": None}
    job.add_scheduler()
    job.add_server(locking(6144) if poor == "server" else [], BPSR_CORES=8, **few)
    job.add_worker(locking(2048) if poor == "rank" else [], DMLC_WORKER_ID=0, **few)
    for worker in [job.add_worker(DMLC_WORKER_ID=machine) for machine in (1, 2)]:
        assert re.search(r"RDMA needs \d+ KiB", worker.joined().error)


def test_a_process_that_is_exempt_from_the_limit_is_not_refused(job):
    status = pathlib.Path("/proc/self/status").read_text()
    if not int(re.search(r"CapEff:\s*(\w+)", status)[1], 16) >> 14 & 1:
        pytest.skip("it needs CAP_IPC_LOCK")
    if pathlib.Path("/proc/self/uid_map").read_text().split()[2] != str(2**32 - 1):
        pytest.skip("in a user namespace, CAP_IPC_LOCK exempts nobody")
    use(job, "double")
    start_pair(job, ["prlimit", "--memlock=65536"])
    job.check_it_works()


def test_a_limit_that_is_met_later_costs_speed_and_then_a_new_server(job):
    use(job, "double", BPSR_CORES=1)
    job.start(2, servers=1, prefix=locking(4096), BPSR_EMBED_SERVER=0)
    resource.prlimit(job.workers[1].pid, resource.RLIMIT_MEMLOCK, (4096, 4096))
    job.check(job.make.push_pull(MIB))
    assert "RDMA may be slow" in job.workers[1].said()
    job.add_server().check_failed("rank 1.*register memory", "ulimit -l")
    job.servers.pop()
    job.check_it_works()


def test_an_endpoint_that_does_not_open_is_not_blamed_on_a_limit(job):
    use(job, "double", FABRIC_DOUBLE="broken")
    reply = job.add_worker(locking(4096), RANK=0, WORLD_SIZE=1).joined()
    reply.check_failed("RESOURCE", "endpoint on double_0.*Invalid argument")
    assert "ulimit" not in reply.error


def test_messages_without_a_lanes_key_are_dropped(job):
    use(job, "double")
    start_pair(job)
    job.check(job.make.push_pull(100_000))
    own = job.workers[1].descriptors()
    rows = map(str.split, pathlib.Path("/proc/net/unix").read_text().splitlines())
    (name,) = [row[7] for row in rows if f"socket:[{row[6]}]" in own and row[4] == "0002"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as stranger:
        stranger.settimeout(DEADLINE_SECONDS)
        for length in (0, 5, 16, 32, 1000, 20_000) * 4:
            stranger.sendto(secrets.token_bytes(length), "\0" + name[1:])
    job.check_it_works()


@pytest.mark.slow
def test_an_idle_job_that_polls_seldom_wakes_and_stays_alive(job):
    """Polling without rest would wake thousands of times. A slow machine only wakes less."""
    use(job, "double", BPSR_PEER_TIMEOUT=2)
    start_pair(job)
    job.check(job.make.push_pull(100_000))
    time.sleep(0.5)
    started, before = time.monotonic(), wake_ups(job.workers[1])
    time.sleep(3)
    assert 0 < wake_ups(job.workers[1]) - before < 100 * (time.monotonic() - started)
    job.check_it_works()


def test_an_idle_reactor_sleeps(job):
    """One that spun would never give up its processor, however slow the machine."""
    use(job, "tcp", BPSR_PEER_TIMEOUT=20)
    start_pair(job)
    job.check(job.make.push_pull(100_000))
    threads = list(pathlib.Path(f"/proc/{job.workers[1].pid}/task").glob("*/stat"))
    wait_until(
        lambda: {thread.read_text().rpartition(") ")[2][0] for thread in threads} == {"S"},
        "all of a rank's threads to sleep",
    )
    job.check_it_works()


@pytest.mark.parametrize("provider", ["tcp", "double"])
def test_lanes_that_open_again_and_again_leave_nothing_behind(job, provider):
    use(job, provider)
    start_pair(job)
    counts = []
    for _ in range(4):
        job.check(job.make.push_pull(100_000))
        for worker in job.workers:
            worker.shutdown()
        for worker in job.workers:
            worker.reply("shutdown").check()
        counts.append([(len(w.descriptors()), w.memory("VmLck")) for w in job.workers])
        for worker in job.workers:
            worker.init()
        job.assemble()
    job.check_it_works()
    assert counts[-1] == counts[0]
    assert counts[0][0][1] == 0


def test_the_doctor_names_the_device_or_its_lack(build):
    def examine(**settings):
        settings = over_rdma(build, "double") | settings
        command = [*locking(4096), build / "bpsr-doctor", "--json"]
        result = run(*command, status=None, seconds=120, bare=True, env=settings)
        findings = json.loads(result.stdout)["findings"]
        return "\n".join(f"{each['level']}: {each['text']}" for each in findings)

    assert re.search("ok: .*efa opens on double_0.*\nwarning: .*lock", examine())
    assert re.search("ok: .*double_0, which DMLC_ENABLE_RDMA=1", examine(DMLC_ENABLE_RDMA=None))
    assert re.search("problem: .*finds no RDMA device", examine(FABRIC_DOUBLE=None))
    assert re.search("note: .*tcp.*software", examine(FI_PROVIDER="tcp"))
    assert re.search("problem: .*open an endpoint on double_0", examine(FABRIC_DOUBLE="broken"))
    unasked = examine(FABRIC_DOUBLE="broken", DMLC_ENABLE_RDMA=None)
    assert re.search("note: .*double_0.*can't use.*open an endpoint", unasked)
