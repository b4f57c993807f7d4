"""tools/benchmark and its lab, at small sizes. Nothing here asserts a speed."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from lab import Lab
from lab.command import MENU
from lab.scenarios.behaviour import BEHAVIOUR_SCENARIOS
from lab.scenarios.compression import RATIOS
from lab.scenarios.costs import COST_SCENARIOS
from lab.scenarios.races import RACES
from lab.scenarios.tensors import gradient_counts, one_tensor, small_counts, tensor_list
from lab.work import MIB, Cluster, limit_seconds

BENCHMARK = Path(__file__).resolve().parents[3] / "tools" / "benchmark"


@pytest.fixture(scope="module")
def namespaces():
    if reason := Lab.why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def unsanitized(sanitized):
    if sanitized:
        pytest.skip("the command is under test here, and test_bench.py has its workloads")


@pytest.fixture
def peer_programs():
    """The command would install them, which is not for a test to do."""
    for program in ("mpicc.openmpi", "mpirun.openmpi", "iperf3", "wirefilter"):
        if shutil.which(program) is None:
            pytest.skip(f"{program} is missing")


@pytest.fixture
def benchmark_command(build, processes):
    """Starts tools/benchmark on one back end, and lets it clean up if the test fails."""
    command = [sys.executable, BENCHMARK, "--build", build, "--io", "libevent"]
    return lambda arguments: processes.spawn(*command, *arguments.split(), polite=True)


def finish(process):
    return process.finish(status=None, seconds=None)


def namespaces_of(process):
    return list(Path("/run/netns").glob(f"bpsr-{process.pid}-*"))


def workers_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    workers = []
    for child in children:
        try:
            if Path(f"/proc/{child}/comm").read_text() == "bpsr-bench\n":
                workers.append(Path(f"/proc/{child}"))
        except (FileNotFoundError, ProcessLookupError):
            continue
    return workers


@pytest.mark.parametrize(
    ("servers", "operation", "seconds"),
    [
        (8, "push-pull", 0.561),
        (4, "push-pull", 0.561),
        (2, "push-pull", 0.674),
        (0, "push-pull", 0.842),
        (0, "broadcast", 0.561),
        (0, "all-gather", 0.421),
    ],
)
def test_the_limit(servers, operation, seconds):
    limit = limit_seconds(Cluster(4, servers, rate="1gbit"), one_tensor(64 * MIB, operation))
    assert limit == pytest.approx(seconds, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "tensors", "elements"), [("resnet-50", 161, 25557032), ("bert-base", 199, 109482240)]
)
def test_the_gradients_are_those_of_the_model(model, tensors, elements):
    counts = gradient_counts(model)
    assert (len(counts), sum(counts)) == (tensors, elements)
    assert tensor_list(MENU[model].size, counts).counts == tuple(counts)


@pytest.mark.parametrize("geometric", [False, True])
def test_small_tensors_span_their_range(geometric):
    counts = small_counts(geometric)
    assert (len(counts), min(counts), max(counts)) == (2000, 1, 4096)


def measure(benchmark_command, arguments):
    """The runs by scenario. Targets may be missed, but no job may fail."""
    process = benchmark_command(f"--json -n 1 -w 0 {arguments}")
    done = finish(process)
    assert done.stdout, done.stderr
    document = json.loads(done.stdout)
    assert done.returncode == (0 if document["holds"] else 1)
    assert namespaces_of(process) == []
    for run in document["runs"]:
        assert run["error"] is None, run["error"]
        assert run["figures"]
    return {run["scenario"]: run for run in document["runs"]}


def figures(run):
    return {figure["measure"]: figure["value"] for figure in run["figures"]}


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces")
def test_the_behaviour_scenarios(benchmark_command):
    small = "--size 1M --late-size 4M --late-delay 0.2 --idle-time 0.2"
    runs = measure(benchmark_command, f"{' '.join(BEHAVIOUR_SCENARIOS)} {small} BPSR_CORES=1")
    for run in runs.values():
        assert (run["bench"]["info"]["io"], run["bench"]["info"]["reactors"]) == ("libevent", 1)
    assert runs["late-server"]["bench"]["info"]["embedded_servers"] == 0
    assert runs["late-server"]["figures"][0]["value"] > 0


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces", "unsanitized", "peer_programs")
def test_races_against_open_mpi(benchmark_command, tmp_path):
    # The rest differ from these only in their numbers.
    others = ("4+2", "8+8", "bert-base", "delay", "cards", "latency")
    names = [name for name in RACES if name not in others]
    outputs = f"--plot {tmp_path}/plot.svg --save {tmp_path}/saved.json"
    runs = measure(benchmark_command, f"{' '.join(names)} --peer mpi --size 128K {outputs}")
    assert list(runs) == names
    for run in runs.values():
        ours, theirs = (run["timings"][name]["median_seconds"] for name in ("bpsr", "Open MPI"))
        assert figures(run)["speed against Open MPI"] == pytest.approx(theirs / ours)
    shapes = {"4+4": (4, 4, 4), "4+0": (4, 4, 0), "2x2+2": (4, 2, 2)}
    for name, shape in shapes.items():
        bench = runs[name]["bench"]
        assert (bench["ranks"], bench["info"]["machines"], bench["info"]["servers"]) == shape
    assert figures(runs["2x2+2"])["bytes on a link / size"] > 1
    assert runs["4+4"]["timings"]["Open MPI"] == runs["4+0"]["timings"]["Open MPI"]

    assert json.loads((tmp_path / "saved.json").read_text())["runs"] == list(runs.values())
    words = [element.text for element in ElementTree.parse(tmp_path / "plot.svg").iter()]
    assert words.count("bpsr, libevent") == words.count("Open MPI") == len(names)


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces", "unsanitized", "peer_programs")
def test_times_by_size_are_drawn(benchmark_command, tmp_path):
    run = measure(benchmark_command, f"local-2 --peer mpi --size 16 --plot {tmp_path}/plot.svg")
    lines = run["local-2"]["bench"]["seconds_by_size"]
    ((size, ours),), ((_, theirs),) = lines["bpsr"], lines["Open MPI"]
    assert size == 8
    assert figures(run["local-2"])["  speed against Open MPI"] == pytest.approx(theirs / ours)
    shapes = [element.tag for element in ElementTree.parse(tmp_path / "plot.svg").iter()]
    assert sum(shape.endswith("polyline") for shape in shapes) == len(lines) == 3


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces", "unsanitized", "peer_programs")
def test_the_cost_scenarios(benchmark_command):
    runs = measure(benchmark_command, f"{' '.join(COST_SCENARIOS)} --size 256K")
    measured = [figure for run in runs.values() for figure in figures(run).items()]
    # That one is a difference of two times, which at this size is noise.
    assert {what for what, value in measured if value <= 0} <= {"added / openssl speed's"}
    assert "added / openssl speed's" in figures(runs["cipher"])
    assert "CPU time / iperf3's" in figures(runs["server-cpu"])
    assert runs["64+8"]["bench"]["info"]["machines"] == 64


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces", "unsanitized")
def test_compression_takes_bytes_off_the_links(benchmark_command):
    runs = measure(benchmark_command, "codecs codec-bytes --size 512K")
    assert len(runs["codecs"]["figures"]) == 3 * len(RATIOS)
    savings = figures(runs["codec-bytes"])
    # Loosely, since at this size the job's start and any retransmissions count for much.
    assert 2 < savings["4+4, onebit: fewer"] < 2 * RATIOS["onebit"]


@pytest.mark.usefixtures("namespaces", "peer_programs")
def test_a_delayed_link_takes_its_round_trip(benchmark_command):
    if not os.access("/dev/net/tun", os.W_OK):
        pytest.skip("there is no /dev/net/tun")
    run = measure(benchmark_command, "delay --no-peers --size 4K")["delay"]
    assert list(run["timings"]) == ["bpsr"]
    assert run["timings"]["bpsr"]["median_seconds"] >= 0.049


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("5+5", "there is no scenario"),
        ("BPSR_IO=uring", "with --io"),
        ("--size lots", "is not a size"),
        ("--size 0", "leaves nothing to measure"),
        ("--rate fast", "is not a rate"),
        ("-n 0", "1 or more --iterations"),
        ("--plot /no/such/folder/plot.svg", "can't be written"),
        ("4+4 --peer gloo --python /no/such/python", "can't be run"),
    ],
)
def test_bad_arguments_are_refused(benchmark_command, arguments, complaint):
    done = finish(benchmark_command(arguments))
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


@pytest.mark.usefixtures("namespaces")
def test_a_failed_peer_leaves_bpsrs_figures(benchmark_command, tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$1" = -c ] || { echo broken >&2; exit 1; }\n')
    python.chmod(0o755)
    done = finish(benchmark_command(f"unshaped --size 64K -n 1 --peer gloo --python {python}"))
    assert done.returncode == 1
    rows = "time .*", "without the cipher .*", "the job failed +NO"
    assert re.search("\n".join(f"unshaped +libevent +{row}" for row in rows), done.stdout)
    assert re.search(r"Gloo: the job failed.*broken", done.stderr, re.DOTALL)


def test_benchmark_reports_a_failed_job(benchmark_command):
    done = finish(benchmark_command("idle BPSR_CORES=many"))
    assert done.returncode == 1
    assert re.search(r"idle +libevent +the job failed +NO", done.stdout)
    assert "BPSR_CORES" in done.stderr


@pytest.mark.usefixtures("namespaces")
def test_benchmark_cleans_up_when_told_to_stop(benchmark_command):
    process = benchmark_command("4+0 --no-peers --size 1M --rate 10mbit -n 100")
    while len(workers := workers_of(process)) < 4:
        assert process.process.poll() is None
        time.sleep(0.05)
    assert len(namespaces_of(process)) == 5
    process.process.send_signal(signal.SIGTERM)
    assert finish(process).returncode == 130
    assert namespaces_of(process) == []
    assert not any(worker.exists() for worker in workers)


@pytest.mark.usefixtures("namespaces")
def test_a_host_that_is_cut_off_is_silent():
    def knock():
        code = f"import socket; socket.create_connection(('{lab.address(1)}', 9), timeout=1)"
        command = lab.command(0, [sys.executable, "-c", code])
        return subprocess.run(command, capture_output=True, text=True, check=False).stderr

    with Lab(2) as lab:
        assert "refused" in knock()
        lab.cut(1)
        assert "timed out" in knock()
        lab.mend(1)
        assert "refused" in knock()
        assert lab.sent_bytes(0) > 0


@pytest.mark.usefixtures("namespaces")
def test_an_unshaped_link_counts_its_bytes():
    code = "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(bytes(1000), ('{}', 9))"
    with Lab(2, rate=None) as lab:
        subprocess.run(
            lab.command(0, [sys.executable, "-c", code.format(lab.address(1))]), check=True
        )
        while lab.sent_bytes(0) < 1000:
            time.sleep(0.01)
