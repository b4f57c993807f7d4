"""The scenarios that measure what bpsr costs in processor time and memory, and how that grows."""

import dataclasses
import secrets
import statistics
from functools import partial

from lab import ours
from lab.job import PROGRAMS, run_job
from lab.lab import Lab, LabError
from lab.peers import iperf, openssl
from lab.processes import JobError, Processes
from lab.scenario import IPERF3, Figure, Outcome, Scenario, Setup, show_seconds
from lab.scenarios import tensors
from lab.work import ELEMENT_BYTES, KIB, MIB, Cluster, Work

GB = 1e9
FAST_LINK_GB_PER_SECOND = 2 * 25 / 8  # In and out.
CIPHER_TURNS = 3
GROWTH = 10
MOST_GROWTH = 12  # Work that is bound by the processor varies by about a fifth.
GROWING_TENSOR_BYTES = KIB


def _serve(setup: Setup, encrypts: bool) -> tuple[ours.Measurement, int]:
    """Also gives the bytes that the server receives and sends in an iteration."""
    cluster, work = Cluster(2, 1), tensors.one_tensor(setup.size)
    settings = {"BPSR_EMBED_SERVER": "0", "BPSR_ENCRYPT": str(int(encrypts))}
    return ours.measure(setup, cluster, work, **settings), 2 * cluster.machines * work.bytes


def server_cpu(setup: Setup) -> Outcome:
    """A server's processor time for each byte in or out, against iperf3's. Neither encrypts."""
    own, moved_bytes = _serve(setup, encrypts=False)
    cost = own.server_cpu_seconds[0] / (moved_bytes / GB)
    speed = f"at {moved_bytes / GB / own.timing.median_seconds:.2f} GB/s, in and out together"
    figures = [Figure("server's CPU time per GB", cost, "<=", None, "s", speed)]
    if IPERF3 in setup.peers:
        each_way = moved_bytes // 2 * (setup.warm_up + setup.iterations)
        try:
            theirs, settings = iperf.least_cpu_seconds_per_byte(each_way, setup.timeout_seconds)
        except JobError as error:
            return Outcome(figures, own.bench, error=f"{IPERF3}: {error}")
        detail = f"{theirs * GB:.3f} s per GB; {settings}"
        figures.append(Figure("CPU time / iperf3's", cost / (theirs * GB), "<=", 1.5, "x", detail))
    return Outcome(figures, own.bench)


def cipher(setup: Setup) -> Outcome:
    """What encrypting adds to that, against OpenSSL's own time for the bytes. They take turns."""
    costs: dict[bool, list[float]] = {True: [], False: []}
    bare = []
    for _ in range(min(CIPHER_TURNS, setup.iterations)):
        for encrypts, each in costs.items():
            own, moved_bytes = _serve(setup, encrypts)
            each.append(own.server_cpu_seconds[0] / (moved_bytes / GB))
        bare.append(openssl.cpu_seconds_per_byte() * GB)
    figures = []
    for name, each in (("with the cipher", costs[True]), ("without it", costs[False])):
        cost, spread = statistics.median(each), f"{min(each):.3f} to {max(each):.3f}"
        cores = cost * FAST_LINK_GB_PER_SECOND
        figures.append(Figure(f"CPU per GB {name}", cost, "<=", None, "s", spread))
        figures.append(Figure("  cores for 25 Gbit/s", cores, "<=", None, "cores", "each way"))
    added = statistics.median(costs[True]) - statistics.median(costs[False])
    theirs = statistics.median(bare)
    detail = f"{added:.3f} s against {theirs:.3f} s per GB"
    figures.append(Figure("added / openssl speed's", added / theirs, "<=", 1.3, "x", detail))
    return Outcome(figures, own.bench)


def kernels(setup: Setup) -> Outcome:
    """The memory traffic of one thread that sums 4 buffers, against that of memcpy."""
    program = str(setup.build / PROGRAMS["worker"])
    flags = ["--json", "--workload=kernels", f"--size={setup.size}", *setup.rounds]
    figures, results = [], []
    for kind in ("float32", "float16", "bfloat16"):
        with Processes(None, setup.timeout_seconds) as job:
            job.start("worker", 0, [program, *flags, f"--type={kind}"], setup.settings)
            bench = job.finish()
        results += bench["results"]
        kernel, copy = (row["bus_bytes_per_second"] for row in bench["results"])
        detail = f"{kernel / GB:.1f} GB/s, memcpy {copy / GB:.1f} GB/s"
        share = 100 * kernel / copy
        figures.append(Figure(f"{kind}'s traffic / memcpy's", share, ">=", 80, "%", detail))
    return Outcome(figures, {**bench, "results": results})


def many_workers(setup: Setup, workers: int, servers: int, encrypts: bool = False) -> Outcome:
    """How long a large job takes to assemble, and the memory that its workers need."""
    flags = ("--workload=late", "--delay=0", f"--size={setup.size}", *setup.rounds)
    plan = setup.plan(workers, servers, *flags)
    if encrypts:
        if reason := Lab.why_unavailable():
            raise LabError(reason)
        settings = {"BPSR_TOKEN": secrets.token_hex(16)}
        plan = setup.plan(workers, servers, *flags, **{**settings, **setup.settings})
    with run_job(dataclasses.replace(plan, is_apart=encrypts)) as job:
        bench = job.finish(watch_memory=True)
    (row,) = bench["results"]
    beyond = [(peak - row["bytes"]) / MIB for peak in row["peak_resident_bytes"]]
    server = max(node.peak_resident_bytes for node in job.with_role("server")) / MIB
    started = "the longest wait of a rank, which includes starting the others"
    took = f"{row['bytes'] / MIB:g} MiB summed in {show_seconds(row['median_seconds'])}"
    least = f"the least is {min(beyond):.1f} MiB"
    figures = [
        Figure("time to assemble", bench["join_seconds"], "<", 5, "s", started),
        Figure("worker's peak beyond tensor", max(beyond), "<", 32, "MiB", least),
        Figure("server's peak memory", server, "<", None, "MiB", took),
    ]
    return Outcome(figures, bench)


def _growth(setup: Setup, less: Work, more: Work, amounts: tuple[str, str]) -> Outcome:
    before, after = (ours.measure(setup, Cluster(2, 1), work) for work in (less, more))
    short, long = before.timing.median_seconds, after.timing.median_seconds
    detail = f"{amounts[0]} in {show_seconds(short)}, {amounts[1]} in {show_seconds(long)}"
    figure = Figure(
        f"time for {GROWTH} times the work", long / short, "<=", MOST_GROWTH, "x", detail
    )
    return Outcome([figure], after.bench)


def more_tensors(setup: Setup) -> Outcome:
    """How the time grows with the tensors that are in flight."""
    tensor = (GROWING_TENSOR_BYTES // ELEMENT_BYTES,)
    count = max(2, setup.size // GROWING_TENSOR_BYTES)
    amounts = f"{count:,} tensors", f"{count * GROWTH:,}"
    return _growth(setup, Work(tensor * count), Work(tensor * count * GROWTH), amounts)


def more_bytes(setup: Setup) -> Outcome:
    """How the time grows with a tensor's size."""
    less, more = tensors.one_tensor(setup.size), tensors.one_tensor(setup.size * GROWTH)
    return _growth(setup, less, more, (f"{less.bytes / MIB:g} MiB", f"{more.bytes / MIB:g} MiB"))


COST_SCENARIOS = {
    "server-cpu": Scenario(
        "2+1 on unshaped links, the server summing everything with no cipher, against iperf3",
        server_cpu,
        rate=None,
        iterations=15,
        peers=[IPERF3],
    ),
    "cipher": Scenario(
        "the same with and without the cipher, against openssl speed",
        cipher,
        rate=None,
        iterations=15,
        packages=["openssl"],
    ),
    "kernels": Scenario(
        "one thread sums 4 buffers of 128 MiB, against memcpy", kernels, rate=None, size=128 * MIB
    ),
    "64+8": Scenario(
        "on loopback, 64 workers and 8 servers assemble and sum 64 MiB",
        partial(many_workers, workers=64, servers=8),
        rate=None,
        iterations=1,
        warm_up=0,
    ),
    "64+8-tls": Scenario(
        "the same with a host name for each, so that every link is encrypted",
        partial(many_workers, workers=64, servers=8, encrypts=True),
        rate=None,
        iterations=1,
        warm_up=0,
    ),
    "more-tensors": Scenario(
        "2+1 on unshaped links, 5,000 and then 50,000 tensors of 1 KiB in flight",
        more_tensors,
        rate=None,
        size=5000 * GROWING_TENSOR_BYTES,
    ),
    "more-bytes": Scenario(
        "2+1 on unshaped links, 64 MiB and then 640 MiB", more_bytes, rate=None, iterations=3
    ),
}
