"""Where bpsr-run puts processes and reactors: on described machines, and on this one."""

import os
import re
import sys
from pathlib import Path

import processes
import pytest

# As Linux numbers them: cores 0-7 and 8-15 are the sockets, and CPU i + 16 is the sibling of i.
TWO_SOCKETS = "pack:2 numa:1 core:8 pu:2(indexes=2*16:1*2)"
ONE_SOCKET = "pack:1 numa:1 core:8 pu:1"
MINE = sorted(os.sched_getaffinity(0))
SHOW_MASK = ["grep", "Cpus_allowed_list", "/proc/self/status"]

needs_two_cpus = pytest.mark.skipif(len(MINE) < 2, reason="needs two CPUs")


@pytest.fixture
def run(build):
    def run(*words, status=0, mask=MINE, **variables):
        command = ["taskset", "-c", ",".join(map(str, mask)), build / "bpsr-run", *words]
        return processes.run(*command, status=status, bare=True, env=variables)

    return run


@pytest.fixture
def plan(run):
    def plan(flags, machine=TWO_SOCKETS, **variables):
        result = run(*flags.split(), "--print-bindings", HWLOC_SYNTHETIC=machine, **variables)
        return result.stdout.splitlines()

    return plan


def expand(text):
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}


def cpus(lines):
    return re.findall(r"CPUs ([\d,-]+)", "\n".join(lines))


def masks(result):
    return [expand(line.split()[-1]) for line in sorted(result.stdout.splitlines())]


def reactor_masks(node):
    found = {}
    for path in Path(f"/proc/{node.pid}/task").glob("*/status"):
        fields = dict(re.findall(r"(\w+):\s+(.*)", path.read_text()))
        if fields["Name"].startswith("bpsr-core-"):
            found[fields["Name"]] = expand(fields["Cpus_allowed_list"])
    return [found[name] for name in sorted(found)]


# ---- Described machines ----


def test_ranks_get_whole_cores_of_one_node(plan):
    assert plan("-n 4") == [
        "rank 0: CPUs 0-3,16-19; node 0; reactors 19",
        "rank 1: CPUs 4-7,20-23; node 0; reactors 23",
        "rank 2: CPUs 8-11,24-27; node 1; reactors 27",
        "rank 3: CPUs 12-15,28-31; node 1; reactors 31",
    ]


def test_servers_spread_too(plan):
    assert plan("-n 2 -s 2") == [
        "the scheduler: not bound",
        "server 0: CPUs 4-7,20-23; node 0; reactors 20,21,22,23",
        "server 1: CPUs 12-15,28-31; node 1; reactors 28,29,30,31",
        "rank 0: CPUs 0-3,16-19; node 0; reactors 19",
        "rank 1: CPUs 8-11,24-27; node 1; reactors 27",
    ]


def test_bpslaunch_binds_ranks_but_no_daemon(plan):
    job = {"DMLC_NUM_WORKER": 2, "DMLC_PS_ROOT_URI": "127.0.0.1", "NVIDIA_VISIBLE_DEVICES": "0,1"}
    assert plan("", DMLC_ROLE="worker", **job)[1:] == [
        "local rank 0: CPUs 0-7,16-23; node 0; reactors 22,23",
        "local rank 1: CPUs 8-15,24-31; node 1; reactors 30,31",
    ]
    assert "the server: not bound" in plan("--bind on", DMLC_ROLE="server", **job)


@pytest.mark.parametrize("ranks", [4, 5, 7, 11, 23, 24])
def test_shares_are_disjoint_even_and_leave_nothing(plan, ranks):
    lines = plan(f"-n {ranks} --bind on", "pack:2 numa:2 core:6 pu:4")
    shares = [expand(text) for text in cpus(lines)]
    assert [cpu for share in shares for cpu in sorted(share)] == list(range(96))
    assert all(len(share) % 4 == 0 and min(share) // 24 == max(share) // 24 for share in shares)
    tenants = [sum(min(share) // 24 == node for share in shares) for node in range(4)]
    assert sum(tenants) == ranks and max(tenants) - min(tenants) <= 1


@pytest.mark.parametrize(
    "flags, machine, reason",
    [
        ("-n 2", ONE_SOCKET, "one NUMA node"),
        ("-n 2", "pack:1 [numa] [numa] core:8 pu:1", "one NUMA node"),
        ("-n 1", TWO_SOCKETS, "equal part"),
        ("-n 5", "pack:4 numa:1 core:8 pu:1", "equal part"),
        ("-n 17", TWO_SOCKETS, "fewer cores"),
        ("-n 4 --bind off", TWO_SOCKETS, "off"),
    ],
)
def test_no_binding_where_it_could_hurt(plan, flags, machine, reason):
    lines = plan(flags, machine)
    assert cpus(lines) == [] and reason in lines[-1]


def test_too_few_cores_give_whole_nodes(plan):
    places = [line.partition(": ")[2] for line in plan("-n 18 --bind on")]
    assert places == ["CPUs 0-7,16-23; node 0"] * 9 + ["CPUs 8-15,24-31; node 1"] * 9


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({"NUMA_ON": 1}, "0-1 2-4 5-7"),
        ({"NUMA_DEFAULT_QUOTA": 1}, "0 1 2-7"),
        ({"NUMA_DEFAULT_QUOTA": 50}, "0-1 2-4 5-7"),
        ({"NUMA_ROOT_QUOTA": 4}, "0-1 2-3 4-7"),
        ({"NUMA_ROOT_QUOTA": 50}, "0 1 2-7"),
        ({"NUMA_DEFAULT_QUOTA": 2, "NUMA_ROOT_QUOTA": 1}, "0-1 2-3 4"),
        ({"NUMA_ROOT_QUOTA": 0, "CPU_BLACKLIST": -1}, ""),
        ({"CPU_BLACKLIST": "0,3,99"}, "1-2,4-7 1-2,4-7 1-2,4-7"),
        ({"CPU_BLACKLIST": "0, 3", "NUMA_ON": 1}, "1-2 4-5 6-7"),
        ({"VISIBLE_CPU_CORES": "1,4-5:7:0-1:2", "CPU_BLACKLIST": 7}, "1,4-5 7 0-1"),
        ({"VISIBLE_CPU_CORES": "0:1:2", "NUMA_ON": 0}, ""),
    ],
)
def test_byteps_variables(plan, variables, expected):
    named = {f"BYTEPS_{name}": value for name, value in variables.items()}
    assert cpus(plan("-n 3", ONE_SOCKET, **named)) == expected.split()


def test_threads_may_count_as_cores(plan):
    quotas = {"BYTEPS_NUMA_DEFAULT_QUOTA": 1, "BYTEPS_NUMA_ROOT_QUOTA": 1}
    assert cpus(plan("-n 2", **quotas)) == ["0,16", "8,24"]
    assert cpus(plan("-n 2", BYTEPS_MULTITHREADED_CPU=0, **quotas)) == ["0", "8"]


def test_a_smaller_node_gets_fewer_ranks(plan):
    lines = plan("-n 3", "pack:2 numa:1 core:4 pu:1", BYTEPS_CPU_BLACKLIST="0-1")
    assert cpus(lines) == ["2-3", "4-5", "6-7"]


def test_reactors_are_pinned_only_with_cores_to_spare(plan):
    assert plan("-n 4 --cores 2")[0].endswith("reactors 18,19")
    assert plan("-n 4 --cores 3")[0].endswith("node 0")
    assert plan("-n 16")[0].endswith("node 0")
    assert plan("-n 4", OMP_PROC_BIND="true")[0].endswith("node 0")


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("NUMA_ON", "maybe", 'is "maybe"'),
        ("NUMA_DEFAULT_QUOTA", "-2", "whole number"),
        ("VISIBLE_CPU_CORES", "0-3", "1 list for 2 ranks"),
        ("VISIBLE_CPU_CORES", "0:", 'rank 1 ""'),
        ("VISIBLE_CPU_CORES", "0:3-1", 'rank 1 "3-1"'),
        ("VISIBLE_CPU_CORES", "0:7-8", "may use only 0-7"),
        ("CPU_BLACKLIST", "0-7", "leaves no CPU"),
        *[("CPU_BLACKLIST", bad, "list of CPUs") for bad in ("x", "1,", "1-", "1 2", "0-99999")],
    ],
)
def test_bad_values_are_refused(run, name, value, message):
    variables = {f"BYTEPS_{name}": value, "HWLOC_SYNTHETIC": ONE_SOCKET}
    said = run("-n", 2, "true", status=2, **variables).stderr
    assert f"BYTEPS_{name}" in said and message in said


def test_a_described_machine_binds_nothing_here(run):
    result = run("-n", 2, *SHOW_MASK, HWLOC_SYNTHETIC=TWO_SOCKETS)
    assert masks(result) == [set(MINE)] * 2 and "another machine" in result.stderr


# ---- This machine ----


@needs_two_cpus
def test_ranks_are_really_bound(run):
    a, b = MINE[:2]
    words = ["-n", 2, "--bind", "on", *SHOW_MASK]
    assert masks(run(*words, mask=[a, b], BYTEPS_MULTITHREADED_CPU=0)) in ([{a}, {b}], [{b}, {a}])
    assert masks(run(*words, mask=[b])) == [{b}, {b}]
    assert masks(run(*words, BYTEPS_VISIBLE_CPU_CORES=f"{b}:{a}")) == [{b}, {a}]
    assert masks(run("-n", 2, *SHOW_MASK, mask=[a, b], BYTEPS_CPU_BLACKLIST=a)) == [{b}, {b}]
    run(*words, status=2, mask=[b], BYTEPS_VISIBLE_CPU_CORES=f"{b}:{a}")


@pytest.mark.skipif(MINE[:2] != [0, 1], reason="needs CPUs 0 and 1")
def test_two_nodes_bind_by_default(run):
    machine = {"HWLOC_SYNTHETIC": "pack:2 numa:1 core:1 pu:1", "HWLOC_THISSYSTEM": 1}
    if "quota" in run("-n", 2, "--print-bindings", **machine).stdout:
        pytest.skip("this cgroup has a CPU quota")
    assert masks(run("-n", 2, *SHOW_MASK, **machine)) == [{0}, {1}]
    assert masks(run("-n", 3, *SHOW_MASK, **machine)) == [set(MINE)] * 3


def test_a_rank_is_told_its_reactors_cpus(run):
    printed = run("-n", 1, "--bind", "on", "--print-bindings").stdout.partition("reactors ")[2]
    show = [sys.executable, "-c", "import os; print(os.environ.get('BPSR_REACTOR_CPUS', ''))"]
    assert run("-n", 1, "--bind", "on", "--no-prefix", *show).stdout.strip() == printed.strip()
    assert run("-n", 1, "--no-prefix", *show, BPSR_REACTOR_CPUS="0,0").stdout == "0,0\n"
    result = run("-n", 2, "--no-prefix", *show, BPSR_REACTOR_CPUS="0,0")
    assert "0,0" not in result.stdout and "ignoring BPSR_REACTOR_CPUS" in result.stderr


@needs_two_cpus
@pytest.mark.parametrize("cores", [None, 3])
def test_reactors_are_really_pinned(job, io, cores):
    a, b = MINE[:2]
    job.start(2, servers=1, BPSR_IO=io, BPSR_CORES=cores, BPSR_REACTOR_CPUS=f"{b},{a}")
    for node in job.servers + job.workers:
        assert reactor_masks(node) == [{b}, {a}, set(MINE)][: cores or 2]
        assert os.sched_getaffinity(node.pid) == set(MINE)
    job.check_it_works()


@pytest.mark.parametrize("value, message", [(MINE[0] + 1, "affinity mask"), ("a", "list of CPUs")])
def test_bad_reactor_cpus_are_refused(job, value, message):
    confined = ["taskset", "-c", str(MINE[0])]
    job.use_scheduler(1, 1)
    job.add_server(confined, BPSR_REACTOR_CPUS=value).check_failed("BPSR_REACTOR_CPUS", message)
    job.add_worker(confined, BPSR_REACTOR_CPUS=value).joined().check_failed("CONFIG", message)


def test_the_library_needs_no_hwloc(build):
    assert b"hwloc" not in (build / "t/system/driver").read_bytes()
    for library in build.glob(".libs/libbpsr.so"):
        assert b"hwloc" not in library.read_bytes()
