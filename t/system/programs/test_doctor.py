"""bpsr-doctor alone, as a job on loopback, and on hosts whose links are slow or blocked."""

import errno
import json
import os
import re
import resource
import shutil
import statistics
import subprocess

import processes
import pytest
from facts import check_names
from harness import DEADLINE_SECONDS, SANITIZER_REPORT, Node
from lab import Lab

GIB = 1 << 30
MEGABIT = 1e6 / 8
MACHINE_CHECKS = {"settings", "processors", "io_uring", "memlock", "descriptors", "shared-memory"}
MACHINE_CHECKS |= {"interfaces", "cuda", "nccl", "libfabric", "encryption"}


def run(*command, status=0, limits=(), **variables):
    def set_limits():
        for kind, soft in limits:
            resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))

    options = {"env": variables, "preexec_fn": set_limits if limits else None}
    result = processes.run(*command, status=status, errors="replace", bare=True, **options)
    assert not SANITIZER_REPORT.search(result.stderr), result.stderr
    return result


def found(report, level=None, check=None):
    return [
        finding
        for finding in report["findings"]
        if level in (None, finding["level"]) and check in (None, finding["check"])
    ]


def words(findings):
    return "\n".join(f"{finding['text']}; {finding['remedy']}" for finding in findings)


def compile_library(path, code):
    if shutil.which("cc") is None:
        pytest.skip("needs cc")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=code, text=True, check=True, timeout=DEADLINE_SECONDS)


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """Variables under which the optional libraries are empty, since real ones load slowly."""
    folder = tmp_path_factory.mktemp("libraries")
    compile_library(folder / "libcuda.so.1", "")
    for name in ("libnccl.so.2", "libfabric.so.1"):
        shutil.copy(folder / "libcuda.so.1", folder / name)
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}


@pytest.fixture
def examine(build, quick):
    def examine(*flags, prefix=(), **options):
        command = [*prefix, build / "bpsr-doctor", "--json", *flags]
        return json.loads(run(*command, **(quick | options)).stdout)

    return examine


# ---- Alone ----


def test_alone_it_makes_every_check_and_text_says_what_json_does(build, why_no_uring):
    report = json.loads(run(build / "bpsr-doctor", "--json").stdout)
    assert {finding["check"] for finding in report["findings"]} == MACHINE_CHECKS
    assert (report["job"], report["problems"]) == (None, 0)
    assert found(report, "note" if why_no_uring else "ok", "io_uring")
    text = run(build / "bpsr-doctor").stdout
    for finding in report["findings"]:
        assert re.search(rf"^{finding['level']} +{finding['check']} ", text, re.M)
        assert finding["text"] in text
        assert finding["remedy"] in text
        assert finding["remedy"] or finding["level"] == "ok"


def test_every_bad_variable_is_named_and_no_job_is_joined(examine, tmp_path):
    bad = {"BPSR_CORES": '\xe0 "lot"\x1b\udcff', "BPSR_IO": "epoll", "BPSR_PEER_TIMEOUT": "soon"}
    bad |= {"BPSR_TOKEN_FILE": tmp_path / "absent", "BPSR_KERNELS": "mmx", "WORLD_SIZE": "two"}
    bad |= {"DMLC_INTERFACE": "nowhere0"}
    report = examine(status=1, RANK=0, **bad)
    problems = found(report, "problem")
    assert sorted(re.search("|".join(bad), each["text"])[0] for each in problems) == sorted(bad)
    assert '\xe0 "lot"??' in words(problems)
    assert report["job"] is None


def test_half_of_a_launchers_variables_is_a_problem(examine):
    check_names(words(found(examine(status=1, RANK=1), "problem")), r"\bRANK\b.*WORLD_SIZE")


def test_doubtful_settings_are_warnings_and_the_token_stays_secret(examine, tmp_path):
    token = tmp_path / "token"
    token.write_text("swordfish")
    token.chmod(0o644)
    doubtful = {"BPSR_PEER_TIMOUT": 5, "BYTEPS_NCCL_NUM_RINGS": 2, "BPSR_TOKEN_FILE": token}
    doubtful |= {"BPSR_COUNTERS_DIR": tmp_path / "absent", "BPSR_TOKN": "swordfish"}
    report = examine(**doubtful)
    warnings = words(found(report, "warning", "settings"))
    check_names(warnings, "BPSR_PEER_TIMOUT .*BPSR_PEER_TIMEOUT")
    assert f"chmod 600 {token}" in warnings
    assert "BPSR_COUNTERS_DIR" in warnings
    check_names(words(found(report, "note")), "BYTEPS_NCCL_NUM_RINGS .*no effect")
    assert "swordfish" not in json.dumps(report)
    assert examine("--strict", status=1, **doubtful)["problems"] == 0


def test_a_default_token_that_a_trainer_would_refuse_is_a_problem(examine, tmp_path):
    job = {"DMLC_PS_ROOT_URI": "0.0.0.0", "DMLC_NUM_WORKER": 2}
    token = tmp_path / "new/bpsr/token"
    assert str(token) in words(found(examine("-m", XDG_CONFIG_HOME=tmp_path / "new", **job), "ok"))
    token.parent.mkdir(parents=True)
    token.touch(exist_ok=False)
    for folder, cause in ((tmp_path / "new", "it is empty"), (token, "can't make the token file")):
        report = examine("-m", status=1, XDG_CONFIG_HOME=folder, **job)
        assert cause in words(found(report, "problem"))


def test_low_limits_are_warnings_for_the_job_that_the_variables_describe(examine):
    limits = [(resource.RLIMIT_NOFILE, 200), (resource.RLIMIT_MEMLOCK, 64 << 10)]
    assert found(examine(limits=limits, BPSR_CORES=1), "ok", "descriptors")
    job = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_NUM_WORKER": 100, "BPSR_CORES": 1}
    report = examine("--machine", limits=limits, **job)
    assert report["job"] is None
    assert "200 allowed" in words(found(report, "warning", "descriptors"))
    assert re.search("64 KiB.*ulimit -l", words(found(report, "warning", "memlock")))


def test_forbidden_io_uring_is_a_problem_only_if_it_is_demanded(examine, build):
    prefix = [build / "t/system/forbid-uring", str(errno.EPERM)]
    assert "seccomp" in words(found(examine(prefix=prefix), "note", "io_uring"))
    report = examine("--io=uring", prefix=prefix, status=1)
    assert "unset BPSR_IO" in words(found(report, "problem", "io_uring"))


def test_libraries_give_their_versions_and_a_broken_one_is_only_a_warning(examine, tmp_path):
    driver = """
        int cuInit(unsigned flags) { return %d; }
        int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
        int cuDeviceGetCount(int *count) { *count = 3; return 0; }
    """
    compile_library(tmp_path / "libcuda.so.1", driver % 0)
    compile_library(tmp_path / "libnccl.so.2", "int ncclGetVersion(int *v) { return *v = 22105; }")
    compile_library(tmp_path / "libfabric.so.1", "int fi_version(void) { return 1 << 16 | 21; }")
    report = examine("--strict", LD_LIBRARY_PATH=tmp_path)
    for version in ("CUDA 12.4, with 3 devices", "NCCL 2.21.5", "libfabric 1.21"):
        assert version in words(found(report, "ok"))

    compile_library(tmp_path / "libcuda.so.1", driver % 803)
    (tmp_path / "libnccl.so.2").write_text("not a library")
    compile_library(
        tmp_path / "libfabric.so.1",
        '#include <unistd.h>\nint fi_version(void) { write(1, "noise", 5); _exit(1); }',
    )
    report = examine(LD_LIBRARY_PATH=tmp_path)
    assert "CUDA error 803" in words(found(report, "warning", "cuda"))
    assert "can't be used" in words(found(report, "warning", "nccl"))
    assert "ended the process" in words(found(report, "warning", "libfabric"))


@pytest.mark.parametrize("flags", [["--time=0"], ["--time=soon"], ["node0"], ["--io=epoll"]])
def test_a_bad_flag_is_refused(build, flags):
    assert "--help" in run(build / "bpsr-doctor", *flags, status=2).stderr


# ---- As a job ----


def start_doctor(job, prefix=(), flags=("--json", "--time=20ms"), **variables):
    command = [*prefix, job.build / "bpsr-doctor", *flags]
    return job.spawn(*command, env=variables, role="doctor", kind=Node)


def outputs(doctors, status):
    assert [doctor.exit_status() for doctor in doctors] == [status] * len(doctors)
    return [doctor.printed() for doctor in doctors]


def only_report(job, doctors, status):
    """Rank 0's, of a job that ends in good order."""
    first, *rest = outputs(doctors, status)
    print(first)
    assert not any(rest)
    for daemon in filter(None, [job.scheduler, *job.servers]):
        assert daemon.exit_status() == 0
    report = json.loads(first)
    assert report["job"]["whole"]
    assert found(report, "ok", "sum")
    return report


def pairs(report, key):
    return {(link["from"], link["to"]) for link in report["job"]["links"] if link[key]}


def test_every_link_is_measured(job, quick, io):
    job.use_scheduler(machines=3, servers=1)
    job.settings |= quick | {"BPSR_IO": io, "BPSR_CORES": 2, "BPSR_TOKEN": "swordfish"}
    job.add_scheduler()
    job.add_server()
    doctors = [start_doctor(job, DMLC_WORKER_ID=rank) for rank in range(3)]
    report = only_report(job, doctors, status=0)
    every = {(source, target) for source in range(3) for target in range(4) if source != target}
    assert pairs(report, "there") == pairs(report, "round_trip_seconds") == every
    assert pairs(report, "back") == {(source, 3) for source in range(3)}
    assert [row["servers"] for row in report["job"]["forecast"]] == [1, 2, 3]
    assert "loopback" in words(found(report, "note", "links"))
    # Only probes that go one way push what is never pulled.
    assert job.total("rank-*", "pushed_bytes") > job.total("rank-*", "pulled_bytes")


def test_with_torchruns_variables_a_machines_first_rank_speaks_for_it(job, quick):
    job.settings |= quick | {"MASTER_ADDR": "127.0.0.1", "BPSR_PORT": job.reserve_port()}
    job.settings |= {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
    doctors = [
        start_doctor(
            job,
            RANK=rank,
            LOCAL_RANK=rank % 2,
            DMLC_WORKER_ID=rank // 2,
            **({"BPSR_CORE": 1} if rank >= 2 else {}),
        )
        for rank in range(4)
    ]
    report = only_report(job, doctors, status=0)
    assert pairs(report, "there") == {(0, 2), (2, 0)}
    assert [finding["node"] for finding in found(report, "warning", "settings")] == [2]


def test_a_machines_links_are_measured_whichever_rank_relays_them(job, quick):
    job.use_scheduler(machines=3, servers=2)
    job.settings |= quick | {"WORLD_SIZE": 6, "BPSR_CORES": 1}
    job.add_scheduler()
    for _ in range(2):
        job.add_server()
    doctors = [start_doctor(job, RANK=rank, DMLC_WORKER_ID=rank // 2) for rank in range(6)]
    report = only_report(job, doctors, status=0)
    every = {(ours, theirs) for ours in (0, 2, 4) for theirs in (0, 2, 4, 6, 7) if ours != theirs}
    assert pairs(report, "there") == pairs(report, "round_trip_seconds") == every
    assert len(report["job"]["links"]) == len(every)


def test_under_bpsr_run_the_report_is_text(build, quick):
    doctor = [build / "bpsr-doctor", "--time=20ms"]
    text = run(build / "bpsr-run", "-n", "2", "-s", "2", *doctor, **quick).stdout
    assert len(re.findall(r"rank [01] +server [01] +[\d.]+ ms .*bit/s .*bit/s$", text, re.M)) == 4
    assert "links between workers aren't used" in text
    assert "More servers would gain nothing" in text
    text = run(build / "bpsr-run", "-n", "3", *doctor, **quick).stdout
    assert text.count("3 ranks on 1 machine") == text.count("is exact") == 1


def test_a_scheduler_that_is_not_there_is_a_problem(examine, job):
    address = f"127.0.0.1:{job.reserve_port()}"
    report = examine("-S", address, "--join-timeout=200ms", status=1)
    check_names(words(found(report, "problem", "job")), rf"reach\D*scheduler\D*{address}")


# ---- On hosts ----

WORKERS = 3
SERVER = 3  # Its host, and its number as a node. The scheduler is there too.


@pytest.fixture
def lab():
    """Tests name it before job, so that it is removed after their processes have ended."""
    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    with Lab(WORKERS + 1, "100mbit") as built:
        yield built


def launch(lab, job, quick, time, **server):
    job.settings |= quick | {"DMLC_PS_ROOT_URI": lab.address(SERVER)}
    job.settings |= {"DMLC_NUM_WORKER": WORKERS, "DMLC_NUM_SERVER": 1}
    job.add_scheduler(lab.command(SERVER, []))
    job.add_server(lab.command(SERVER, []), **server)
    return [
        start_doctor(job, lab.command(host, []), ["--json", f"--time={time}"], DMLC_WORKER_ID=host)
        for host in range(WORKERS)
    ]


def throttle(namespace, device):
    """One direction of a link, with a bucket too small to hide in a short measurement."""
    bucket = f"qdisc replace dev {device} root tbf rate 10mbit burst 16kb latency 50ms"
    tc = shutil.which("tc") or shutil.which("tc", path="/usr/sbin:/sbin")
    subprocess.run([tc, "-n", namespace, *bucket.split()], check=True)


def check_forecast(report):
    """Against bpsr(7)'s shares, with each kind of node at its slowest one's rate."""
    n = WORKERS
    rates = [
        min((node[f"{way}_is_floor"], node[way]) for way in ("sends", "receives"))[1]
        for node in report["job"]["nodes"]
    ]
    rows = report["job"]["forecast"]
    assert [row["servers"] for row in rows] == [1, 2, 3]
    for row in rows:
        k = row["servers"]
        server = min(rates[SERVER], statistics.median_high(rates)) if k > 1 else rates[SERVER]
        limit = 2 * n * (n - 1) / (n * n + k * n - 2 * k) * GIB / min(*rates[:n], server)
        assert row["seconds_per_gib"] == pytest.approx(limit, rel=1e-3)
        assert row["gain"] == pytest.approx(rows[0]["seconds_per_gib"] / limit, rel=1e-3)


@pytest.mark.parametrize(("node", "way"), [(1, "receives"), (SERVER, "sends")])
def test_a_node_that_is_slow_in_one_direction_is_named(lab, job, quick, node, way):
    """Load only lowers rates, so the slow one is bounded from above, and by the others."""
    if way == "sends":
        throttle(lab.namespace(node), "eth0")
    else:
        throttle(lab.namespace(node).rpartition("-")[0] + "-switch", f"port{node}")
    report = only_report(job, launch(lab, job, quick, "150ms"), status=1)
    (slow,) = [e for e in found(report, check="slow") if (e["node"], e["peer"]) == (node, None)]
    assert re.match(rf"(rank 1|server 0) \([^)]*{lab.address(node)}\S*\) is slow", slow["text"])
    measured = report["job"]["nodes"][node]
    assert measured[way] < 15 * MEGABIT
    assert not measured[f"{way}_is_floor"]
    assert measured[way] < measured["sends" if way == "receives" else "receives"]
    assert not found(report, "warning", "encryption")
    check_forecast(report)


def test_a_cipher_that_limits_a_link_is_named(lab, job, quick, tmp_path):
    """Whatever the load, the cipher seems to take a minute of the processor for each buffer."""
    clock = """
        #include <sys/syscall.h>
        #include <time.h>
        #include <unistd.h>
        int clock_gettime(clockid_t clock, struct timespec *now) {
            static __thread time_t minutes;
            if (clock != CLOCK_THREAD_CPUTIME_ID)
                return syscall(SYS_clock_gettime, clock, now);
            *now = (struct timespec){.tv_sec = 60 * minutes++};
            return 0;
        }
    """
    compile_library(tmp_path / "clock.so", clock)
    job.settings |= quick | {"DMLC_PS_ROOT_URI": lab.address(0), "DMLC_NUM_WORKER": 2}
    job.settings["BPSR_CORES"] = 1
    job.add_scheduler(lab.command(0, []))
    slowed = ["env", f"LD_PRELOAD={tmp_path / 'clock.so'}"]
    doctors = [start_doctor(job, lab.command(h, slowed), DMLC_WORKER_ID=h) for h in range(2)]
    named = found(only_report(job, doctors, status=0), "warning", "encryption")
    assert [(each["node"], each["peer"]) for each in named] == [(0, 1), (1, 0)]
    for each in named:
        check_names(words([each]), f"cipher.*{lab.address(each['peer'])}.* 1 reactor.*BPSR_CORES")


def test_a_slow_link_between_two_sound_machines_is_named(lab, job, quick):
    tc = shutil.which("tc") or shutil.which("tc", path="/usr/sbin:/sbin")
    for line in (
        "qdisc replace dev eth0 root handle 1: htb default 1",
        "class add dev eth0 parent 1: classid 1:1 htb rate 100mbit quantum 1514",
        "class add dev eth0 parent 1: classid 1:2 htb rate 10mbit quantum 1514",
        f"filter add dev eth0 parent 1: protocol ip u32 match ip dst {lab.address(2)} flowid 1:2",
    ):
        if subprocess.run([tc, "-n", lab.namespace(1), *line.split()]).returncode != 0:
            pytest.skip("needs a kernel with htb and u32")
    report = only_report(job, launch(lab, job, quick, "100ms"), status=1)
    assert (1, 2) in {(each["peer"], each["node"]) for each in found(report, "problem", "slow")}


def block(lab, source, target):
    command = ["ip", "route", "add", "prohibit", target]
    subprocess.run(lab.command(source, command), check=True)


@pytest.mark.slow
def test_a_worker_that_no_other_reaches_is_named_though_the_job_routes_around_it(lab, job, quick):
    for source in (0, 1):
        block(lab, source, lab.address(2))
    job.settings["BPSR_PEER_TIMEOUT"] = 4
    report = only_report(job, launch(lab, job, quick, "20ms"), status=1)
    # Rank 2's own dials are refused by nobody, but never answered.
    assert pairs(report, "blocked") == {(0, 2), (1, 2), (2, 0), (2, 1)}
    (blocked,) = found(report, "problem", "blocked")
    assert blocked["node"] == 2
    assert re.match(rf"rank 2 \(.*{lab.address(2)}\) is blocked", blocked["text"])
    assert pairs(report, "there") == {(source, SERVER) for source in range(WORKERS)}


@pytest.mark.slow
def test_a_blocked_link_is_told_by_the_rank_that_relays_it(lab, job, quick):
    """Each of the two ranks relays the one lane of one server."""
    job.settings |= quick | {"DMLC_PS_ROOT_URI": lab.address(SERVER), "DMLC_NUM_WORKER": 1}
    job.settings |= {"DMLC_NUM_SERVER": 2, "BYTEPS_FORCE_DISTRIBUTED": 1, "WORLD_SIZE": 2}
    job.settings |= {"BPSR_CORES": 1, "BPSR_PEER_TIMEOUT": 4, "DMLC_WORKER_ID": 0}
    job.add_scheduler(lab.command(SERVER, []))
    for host in (1, 2):
        block(lab, 0, lab.address(host))
        job.add_server(lab.command(host, []))
    doctors = [start_doctor(job, lab.command(0, []), RANK=r, LOCAL_RANK=r) for r in range(2)]
    first, second = (pairs(json.loads(text), "blocked") for text in outputs(doctors, status=1))
    assert (first, second) in (({(0, 2)}, {(1, 3)}), ({(0, 3)}, {(1, 2)}))


@pytest.mark.slow
def test_a_blocked_server_fails_the_job_yet_each_rank_tells_what_it_reached(lab, job, quick):
    second = lab.address(100)
    subprocess.run(lab.command(SERVER, ["ip", "address", "add", second, "dev", "eth0"]), check=True)
    for source in (0, 2):
        block(lab, source, second)
    job.settings["BPSR_PEER_TIMEOUT"] = 4
    doctors = launch(lab, job, quick, "20ms", DMLC_NODE_HOST=second)
    for rank, report in enumerate(map(json.loads, outputs(doctors, status=1))):
        assert not report["job"]["whole"]
        assert len(report["job"]["links"]) == 3
        assert pairs(report, "blocked") == (set() if rank == 1 else {(rank, SERVER)})
        assert "can't reach server 0" in words(found(report, "problem", "job"))
        blocked = found(report, "problem", "blocked")
        assert [each["node"] for each in blocked] == ([] if rank == 1 else [SERVER])
        assert rank == 1 or re.search(f"{second}.* does reach 2 others", words(blocked))
