"""bpsr-bench, as real processes. Nothing here asserts a speed."""

import json
import re
import socket
import statistics
import time

import pytest
from processes import run

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "int32", "int64", "bool"]
ARITHMETIC = ["sum", "avg", "min", "max", "prod"]
BITWISE = ["band", "bor", "bxor"]
MIB = 1 << 20


class Bench:
    """bpsr-bench in each role, on loopback."""

    def __init__(self, build, processes):
        self._program = build / "bpsr-bench"
        self._processes = processes

    def start(self, arguments, **variables):
        return self._processes.spawn(self._program, *arguments.split(), env=variables)

    def run_alone(self, arguments, **variables):
        return self.start(arguments, **variables).finish(status=None, seconds=None)

    def run(self, arguments, workers=2, servers=1, **variables):
        """Returns the workers' results. arguments is one string, or one for each worker."""
        each = [arguments] * workers if isinstance(arguments, str) else arguments
        self._processes.use_scheduler(workers, servers)
        roles = ["scheduler"] + ["server"] * servers
        daemons = [self.start("", DMLC_ROLE=role, **variables) for role in roles]
        ranks = [
            self.start(each[rank], DMLC_ROLE="worker", DMLC_WORKER_ID=rank, **variables)
            for rank in range(workers)
        ]
        results = [rank.finish(status=None, seconds=None) for rank in ranks]
        if all(result.returncode == 0 for result in results):
            for daemon in daemons:
                daemon.finish()
        return results

    def measure(self, arguments, **shape):
        """Returns the JSON document of a run that must succeed."""
        results = self.run(f"--json {arguments}", **shape)
        assert_succeeded(results)
        assert [result.stdout for result in results[1:]] == [""] * (len(results) - 1)
        document = json.loads(results[0].stdout)
        assert document["wrong"] == 0
        return document


def assert_succeeded(results):
    assert all(result.returncode == 0 for result in results), [r.stderr for r in results]


def column(document, key):
    return [row[key] for row in document["results"]]


@pytest.fixture
def cluster(build, processes):
    return Bench(build, processes)


def test_sweep_prints_a_table_under_the_launcher(build):
    flags = ["-b", "1K", "-e", "256K", "-f", "16", "-n", "2", "-w", "1"]
    command = [build / "bpsr-run", "-n", "3", "-s", "1", build / "bpsr-bench", *flags]
    done = run(*command)
    rows = re.findall(r"push-pull +(\d+) +(\d+) +float32 +sum(?: +[\d.]+){3} +0\n", done.stdout)
    assert rows == [("1024", "256"), ("16384", "4096"), ("262144", "65536")]
    assert "ranks 3, machines 3, servers 1" in done.stdout


def test_json_holds_the_facts_and_every_time(cluster):
    document = cluster.measure("-s 100K -n 4 -w 1 --io libevent --cores 2", workers=3)
    assert (document["workload"], document["ranks"], document["in_place"]) == ("sweep", 3, False)
    facts = {"machines": 3, "servers": 1, "embedded_servers": 3, "reactors": 2, "io": "libevent"}
    assert facts.items() <= document["info"].items()
    assert document["info"]["operation_bytes"] >= 5 * 102400
    assert document["join_seconds"] > 0
    (row,) = document["results"]
    assert len(row["seconds"]) == 4
    assert row["median_seconds"] == pytest.approx(statistics.median(row["seconds"]), abs=1e-9)
    rate = 102400 / row["median_seconds"]
    assert row["algorithm_bytes_per_second"] == pytest.approx(rate, rel=1e-3)
    assert row["bus_bytes_per_second"] == pytest.approx(rate * 4 / 3, rel=1e-3)


@pytest.mark.parametrize("placement", ["", "--in-place"])
def test_every_type_and_rule(cluster, placement):
    document = cluster.measure(f"-s 70001 -d all -o all -n 1 -w 0 {placement}", workers=3)
    expected = [(kind, rule) for kind in FLOATS for rule in ARITHMETIC]
    expected += [(kind, rule) for kind in INTEGERS for rule in ARITHMETIC + BITWISE]
    assert [(row["type"], row["rule"]) for row in document["results"]] == expected


def test_sweep_from_zero_takes_each_count_once(cluster):
    assert column(cluster.measure("-b 0 -e 16 -f 2 -n 1"), "count") == [0, 1, 2, 4]


def test_broadcast(cluster):
    document = cluster.measure("--op broadcast --root 1 -s 200K -d all -n 2", workers=3)
    assert column(document, "type") == FLOATS + INTEGERS
    assert set(column(document, "name")) == {"broadcast"}


@pytest.mark.parametrize(
    ("operation", "count", "bus_factor"),
    [
        ("reduce", 25600, 1),
        ("all-gather", 25599, 2 / 3),
        ("reduce-scatter", 25599, 2 / 3),
        ("all-to-all", 25599, 2 / 3),
    ],
)
def test_collectives(cluster, operation, count, bus_factor):
    (row,) = cluster.measure(f"--op {operation} --root 2 -s 100K -n 2", workers=3)["results"]
    assert (row["name"], row["count"]) == (operation, count)
    rate = row["algorithm_bytes_per_second"]
    assert row["bus_bytes_per_second"] == pytest.approx(rate * bus_factor, rel=1e-3)


def test_list(cluster, tmp_path):
    (tmp_path / "shapes").write_text("# A model.\n1000 bias\n\n 64x3x7x7 weight\n0\n1")
    document = cluster.measure(f"-W list --list {tmp_path}/shapes -n 2 -w 0")
    assert column(document, "count") == [1000 + 64 * 3 * 7 * 7 + 1]
    assert document["info"]["operations"] >= 2 * 4


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("# Nothing.\n", "lists no tensor"),
        ("4\n3x\n", "line 2"),
        ("-4\n", "line 1"),
        ("99999999x99999999\n", "2^40"),
    ],
)
def test_a_bad_list_is_refused(cluster, tmp_path, text, complaint):
    (tmp_path / "shapes").write_text(text)
    result = cluster.run_alone(f"-W list --list {tmp_path}/shapes")
    assert result.returncode == 2
    assert complaint in result.stderr


def test_latency(cluster):
    document = cluster.measure("-W latency --tensors 20 -n 2 -w 0")
    assert column(document, "bytes") == [4096]
    assert document["info"]["operations"] >= 2 * 20


def test_kernels(cluster):
    result = cluster.run_alone("--json -W kernels --inputs 3 -s 100K -d all -n 1")
    assert_succeeded([result])
    document = json.loads(result.stdout)
    assert column(document, "name") == ["kernel", "memcpy"] * len(FLOATS + INTEGERS)
    for row, buffers in zip(document["results"], (4, 2), strict=False):
        rate = row["algorithm_bytes_per_second"]
        assert row["bus_bytes_per_second"] == pytest.approx(rate * buffers, rel=1e-3)


def test_codecs(cluster):
    result = cluster.run_alone("--json -W codecs --compression onebit -d float16 -s 7168 -n 2")
    assert_succeeded([result])
    document = json.loads(result.stdout)
    assert column(document, "name") == ["encode", "recode", "decode"]
    for row in document["results"]:
        rate = row["algorithm_bytes_per_second"]
        assert row["bus_bytes_per_second"] == pytest.approx(rate / 14, rel=1e-3)


def test_barrier(cluster):
    (row,) = cluster.measure("--op barrier -n 3")["results"]
    assert (row["name"], row["bytes"], len(row["seconds"])) == ("barrier", 0, 3)


@pytest.mark.parametrize("delay", ["0", "50ms"])
def test_priority(cluster, delay):
    document = cluster.measure(f"-W priority -s 2M --urgent-size 8K --delay {delay} -n 2 -w 0")
    assert column(document, "name") == ["large", "urgent"]
    assert column(document, "bytes") == [2 * MIB, 8192]
    assert min(column(document, "median_seconds")) > 0


def test_shuffle(cluster):
    document = cluster.measure("-W shuffle -s 3M --tensors 50 -n 2 -w 0", workers=3, servers=2)
    assert column(document, "name") == ["in-order", "shuffled"]
    assert column(document, "bytes") == [3 * MIB] * 2
    assert document["info"]["operations"] >= 4 * 50


def test_late(cluster):
    document = cluster.measure("-W late -s 16M --delay 300ms")
    (row,) = document["results"]
    assert document["in_place"]
    assert row["seconds"][0] >= 0.3
    assert [peak > 16 * MIB for peak in row["peak_resident_bytes"]] == [True, True]


def test_idle(cluster):
    start = time.monotonic()
    (row,) = cluster.measure("-W idle -s 64K --idle-time 500ms")["results"]
    assert time.monotonic() - start >= 0.5
    assert len(row["idle_cpu_nanoseconds"]) == 2


@pytest.mark.parametrize(
    ("flags", "wrong"),
    [
        ("", [3]),
        ("--op broadcast", [3]),
        ("--op reduce --root 1", [3]),
        ("--op all-gather", [6]),
        ("--op reduce-scatter", [3]),
        ("--op all-to-all", [6]),
        ("-W latency --tensors 3", [3]),
        ("-W kernels", [3, 0]),
        ("-W codecs --compression topk:0.1", [0, 0, 3]),
        ("--compression onebit", [3]),
        ("-W priority --delay 0", [3, 3]),
        ("-W shuffle --tensors 5", [3, 3]),
        ("-W late --delay 0", [3]),
        ("-W idle --idle-time 0", [1]),
    ],
)
def test_one_wrong_bit_on_one_rank_fails_all(cluster, flags, wrong):
    first, last = cluster.run(f"--spoil --json -s 100K -n 2 -w 1 {flags}")
    assert (first.returncode, last.returncode) == (1, 1)
    assert column(json.loads(first.stdout), "wrong") == wrong
    assert f"rank 1 got {sum(wrong)} wrong element" in last.stderr


def test_a_rank_with_other_values_is_noticed_in_every_type_and_rule(cluster):
    flags = "--json -s 16K -d all -o all -n 1 -w 0 --seed"
    first, last = cluster.run([f"{flags} 1", f"{flags} 2"])
    assert (first.returncode, last.returncode) == (1, 1)
    for row in json.loads(first.stdout)["results"]:
        assert row["wrong"] > row["count"] / 10, row


def test_a_failed_job_prints_no_document(cluster):
    for result in cluster.run(["--json -s 4K", "--json -s 8K"]):
        assert (result.returncode, result.stdout) == (1, "")
        assert "bpsr-bench: " in result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-d float8", "one of all, float16"),
        ("-W nap", "one of sweep, priority"),
        ("-o bxor", "a rule for integers"),
        ("-n 0", "--iterations"),
        ("-s lots", "such as 4096"),
        ("-b 2M -e 1M", "above --max-bytes"),
        ("-W late --op barrier", "drop --op"),
        ("--op all-gather -i", "drop --in-place"),
        ("-W list", "give both or neither"),
        ("-W codecs", "give --compression"),
        ("--compression topk", "as in topk:0.01"),
        ("--compression int8 -o max", "only sums and averages of floats"),
        ("--compression int8 -W late", "is for sweeps"),
        ("1024 10 0", "DMLC_ROLE"),
    ],
)
def test_bad_flags_are_refused(cluster, arguments, complaint):
    result = cluster.run_alone(arguments)
    assert result.returncode == 2
    assert complaint in result.stderr


@pytest.mark.parametrize(("workers", "length"), [(1, 102400), (2, 1001)])
def test_pslite_push_then_pull(cluster, workers, length):
    results = cluster.run(f"{length} 3 0", workers=workers, servers=2)
    assert_succeeded(results)
    line = rf"(push|pull) {length} bytes to each server, repeat=3, total_time=[\d.]+ms\n"
    for result in results:
        assert re.findall(line, result.stderr) == ["push", "pull"]


@pytest.mark.parametrize(
    ("operands", "banner"), [("", "PUSH_PULL"), ("1 2", "PUSH_ONLY"), ("1 3", "PULL_ONLY")]
)
def test_pslite_goodput(cluster, operands, banner):
    results = cluster.run(
        f"102400 {operands}", NUM_KEY_PER_SERVER=4, LOG_DURATION=2, TOTAL_DURATION=5
    )
    assert_succeeded(results)
    line = r"\[0\]\tApplication goodput: ([\d.]+) Gbps\.\tAvg latency = (\d+) ns per key\n"
    for result in results:
        assert f"========= {banner} mode =========\n" in result.stderr
        assert "========= msg_size=102400 bytes =========\n" in result.stderr
        reports = re.findall(line, result.stderr)
        assert len(reports) == 3
        for gigabits, latency_ns in reports:
            # A key's latency lies within its round, at any speed.
            assert 0 < int(latency_ns) <= 1.01 * 8 * 102400 * 4 / float(gigabits)


def test_pslite_endless_run_stops_at_a_wrong_result(cluster):
    first, last = cluster.run("--spoil 4096", NUM_KEY_PER_SERVER=2, LOG_DURATION=2)
    assert (first.returncode, last.returncode) == (1, 1)
    assert "wrong elements" in last.stderr


def test_a_lone_worker_dials_only_as_the_connectivity_benchmark(cluster):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        variables = {
            "DMLC_ROLE": "worker",
            "DMLC_NUM_WORKER": 1,
            "DMLC_NUM_SERVER": 1,
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": port,
        }
        assert_succeeded([cluster.run_alone("-s 4K -n 1", **variables)])
        dialled = cluster.run_alone("--join-timeout 1 1024 1 0", **variables)
    assert dialled.returncode == 1
    assert f"127.0.0.1:{port}" in dialled.stderr
