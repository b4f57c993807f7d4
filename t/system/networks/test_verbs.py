"""What only a real verbs stack shows. t/fabric/run runs this in t/fabric/guest."""

import json
import os
import pathlib
import re
import signal

import pytest
from harm import last_word, launch, wait_until_running
from harness import RDMA, wait_until, without_privilege
from hosts import RENAMED
from operations import MIB
from processes import run

pytestmark = pytest.mark.skipif(RDMA != "verbs", reason="it needs t/fabric/guest")


def counted(name):
    """By the kernel, on all devices."""
    total = 0
    for folder in pathlib.Path("/sys/class/infiniband").glob("*/ports/1/hw_counters"):
        (folder / "lifespan").write_text("0")
        total += int((folder / name).read_text())
    return total


def bench(build, ranks=2, prefix=(), status=0):
    """It checks every result. Each rank stands for a machine."""
    command = [*prefix, build / "bpsr-run", "-n", ranks, "-s", 1, build / "bpsr-bench"]
    command += ["--size", "4M", "--iterations", 2]
    libraries = os.environ.get("LD_LIBRARY_PATH")
    settings = {"DMLC_ENABLE_RDMA": 1, "BPSR_SHM": 0, "LD_LIBRARY_PATH": libraries}
    return run(*command, status=status, seconds=150, bare=True, env=settings)


@pytest.mark.parametrize("number", range(int(os.environ.get("TEST_JOBS", "1"))))
def test_a_job_ends_well_with_default_settings(build, number):
    before = counted("rdma_recvs")
    assert "wrong elements: 0" in bench(build).stdout
    assert counted("rdma_recvs") - before > 100


def test_an_ordinary_users_job_runs_in_8_mib(job):
    job.unprivileged = True
    job.start(3, servers=1, BPSR_CORES=2)
    job.check(job.make.push_pull(MIB))
    assert all(0 < node.memory("VmPin") < 8 * MIB for node in job.workers + job.servers)
    job.finish()


def test_a_larger_job_is_refused_with_an_amount_that_is_enough(new_job):
    refused, job = new_job(), new_job()
    refused.use_scheduler(machines=4, servers=1)
    reply = refused.add_worker(without_privilege(), DMLC_WORKER_ID=0, BPSR_CORES=4).joined()
    reply.check_failed("RESOURCE", "only 8192 KiB", "ulimit -l")
    needed = int(re.search(r"needs (\d+) KiB", reply.error)[1]) * 1024
    limited = ["prlimit", f"--memlock={needed}", "setpriv", "--bounding-set=-ipc_lock"]
    job.start(4, servers=1, prefix=limited, BPSR_CORES=4)
    job.check(job.make.push_pull(MIB))
    job.finish()


@pytest.mark.parametrize(("encrypts", "most_copies"), [(0, 2.05), (1, 1.05)])
def test_what_a_mebibyte_costs(job, encrypts, most_copies):
    """A server sends as much as it receives, so its copies are those of both ends of a lane."""
    job.settings["LD_PRELOAD"] = job.build / "t/fabric/.libs/copies.so"
    # A window that was measured here would cut runs far shorter than a card's.
    job.settings["BYTEPS_SCHEDULING_CREDIT"] = 8
    messages, stalls = counted("rdma_recvs"), counted("rcvd_rnr_err")
    job.start(2, 1, prefix=RENAMED, BPSR_CORES=1, BPSR_EMBED_SERVER=0, BPSR_ENCRYPT=encrypts)
    (server,) = job.servers
    locked = [server.memory("VmPin")]
    for _ in range(4):
        job.check(job.make.push_pull(4 * MIB))
    locked.append(server.memory("VmPin"))
    job.finish()
    copied = int((job.folder / f"copied-{server.pid}").read_text())
    copies = copied / job.total("server-*", "rdma_bytes")
    messages = (counted("rdma_recvs") - messages) * MIB / job.total("*", "rdma_bytes")
    print(f"{copies:.2f} copies, {messages:.1f} messages, {[n >> 10 for n in locked]} KiB locked")
    assert 0.9 < copies < most_copies
    assert 7 < messages < 20
    assert locked[0] < 1.25 * MIB and locked[0] < locked[1] < 18 * MIB
    assert counted("rcvd_rnr_err") == stalls, "a message found no buffer"


def test_the_code_of_mmap_is_left_alone(job):
    job.start(2, embedded=True, BPSR_CORES=1)
    job.check(job.make.push_pull(100_000))
    process = pathlib.Path(f"/proc/{job.workers[0].pid}")
    pattern = r"^(\w+)-(\w+) r-xp (\w+) .* (/\S+/libc\.so\.6)$"
    *numbers, path = re.search(pattern, (process / "maps").read_text(), re.MULTILINE).groups()
    start, end, offset = (int(number, 16) for number in numbers)
    with (process / "mem").open("rb") as memory:
        memory.seek(start)
        is_intact = (
            memory.read(end - start) == pathlib.Path(path).read_bytes()[offset:][: end - start]
        )
    assert is_intact
    job.finish()


@pytest.mark.parametrize("victim", ["server", "rank"])
@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_lanes_close_safely_with_messages_unread(job, victim, harm):
    """jemalloc spoils what is freed. The job fails if any process crashes."""
    job.settings |= {"MALLOC_CONF": "junk:true", "BPSR_PEER_TIMEOUT": 5, "BPSR_CORES": 1}
    launch(job, "servers-and-workers")
    wait_until_running(job)
    # A job might outlive a server, but never a rank.
    harmed = [job.nodes[-1], *job.servers * (victim == "server")]
    for node in harmed:
        node.kill() if harm == signal.SIGKILL else node.stop()
    assert all(last_word(node) for node in job.nodes if node not in harmed)
    if harm == signal.SIGSTOP:
        for node in harmed:
            node.resume()
            assert last_word(node)


def test_a_lane_that_moves_gives_its_memory_back(job):
    """An idle lane locks less than 1 MiB."""
    job.start(2, servers=1, BPSR_CORES=1, BPSR_EMBED_SERVER=0, BYTEPS_SCHEDULING_CREDIT=8)
    worker = job.workers[0]
    for _ in range(3):
        job.check(job.make.push_pull(2 * MIB))
        assert worker.memory("VmPin") > MIB
        job.add_server()
        leaving = job.servers.pop(0)
        leaving.process.send_signal(signal.SIGTERM)
        assert leaving.exit_status() == 0
        wait_until(lambda: worker.memory("VmPin") < MIB, "the old lane's buffers to go")
    job.check_it_works()


@pytest.mark.parametrize(
    ("host", "names", "expected"),
    [
        ("192.0.2.1", None, ["rxe0", "rxe0"]),
        ("192.0.2.129", None, ["rxe1", "rxe2"]),
        ("192.0.2.1", "rxe1", ["rxe1", "rxe1"]),
    ],
)
def test_reactors_take_turns_at_the_devices_on_one_network(job, host, names, expected):
    job.settings |= {"BPSR_CORES": 2, "BPSR_LOG_LEVEL": "info", "BPSR_RDMA_DEVICE": names}
    job.settings |= {"MASTER_ADDR": host, "BPSR_PORT": job.reserve_port(host), "WORLD_SIZE": 2}
    for rank in range(2):
        job.add_worker(RANK=rank, DMLC_WORKER_ID=rank)
    job.assemble()
    job.check_it_works()
    chosen = sorted(set(re.findall(r"reactor (\d) uses .* on (\w+),", job.workers[0].said())))
    assert chosen == list(zip("01", expected, strict=True))


def start_across_the_wire(job, first="rxe1"):
    job.settings |= {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": job.reserve_port(), "BPSR_CORES": 1}
    for rank, device in enumerate([first, "rxe2"]):
        job.add_worker(RANK=rank, WORLD_SIZE=2, DMLC_WORKER_ID=rank, BPSR_RDMA_DEVICE=device)


def test_a_cut_wire_between_live_nodes_is_named(job):
    job.settings["BPSR_PEER_TIMEOUT"] = 6
    start_across_the_wire(job)
    job.assemble()
    job.check(job.make.push_pull(MIB))
    run("tc", "qdisc", "add", "dev", "wire1", "root", "netem", "loss", "100%")
    try:
        for (reply,) in job.run([[call] for call in job.make.push_pull(MIB)]):
            reply.check_failed("PEER", "link.*both.*alive", "RDMA")
        job.shut_down()
    finally:
        run("tc", "qdisc", "delete", "dev", "wire1", "root")


def test_devices_on_different_networks_fail_the_start(job):
    job.settings["BPSR_PEER_TIMEOUT"] = 6
    start_across_the_wire(job, first="rxe0")
    for worker in job.workers:
        worker.joined().check_failed("PEER", "RDMA")


def test_the_doctor_opens_an_endpoint(build):
    def examine(*prefix):
        settings = {"DMLC_ENABLE_RDMA": 1, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH")}
        result = run(*prefix, build / "bpsr-doctor", "--json", status=None, bare=True, env=settings)
        findings = json.loads(result.stdout)["findings"]
        return "\n".join(f"{each['level']}: {each['text']}" for each in findings)

    assert re.search("ok: .*verbs opens on rxe0", examine())
    limited = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"]
    assert re.search(r"problem: .*needs \d+ KiB.*only 64 KiB", examine(*limited))
