"""What a rank records of its operations: the timeline, sampled values, and the logs."""

import collections
import contextlib
import json
import os
import re
import time

import numpy as np
import pytest
from operations import MIB

TRACING = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_START_STEP": 2, "BYTEPS_TRACE_END_STEP": 3}
WILD_NAME = 'a"b\\c\x1b\u00e9'


def events_of(job, rank):
    document = json.loads((job.folder / f"trace/rank-{rank}.json").read_bytes())
    assert document["displayTimeUnit"] == "ms"
    return document["traceEvents"]


def check_tracks(events):
    """A viewer drops the events of a track that overlap."""
    tracks = collections.defaultdict(list)
    for event in events:
        assert (event["ph"], event["cat"], event["args"]["name"]) == ("X", "Comm", event["pid"])
        assert event["dur"] >= 0 and abs(event["ts"] / 1e6 - time.time()) < 600
        tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for spans in map(sorted, tracks.values()):
        assert all(a[1] <= b[0] for a, b in zip(spans, spans[1:], strict=False))


def stages_by_key(events, name, step):
    stages = collections.defaultdict(set)
    for event in events:
        if (event["pid"], event["args"]["step"]) == (f"Comm.{name}", step) and event[
            "tid"
        ] != "total":
            stages[int(event["tid"])].add(event["name"].removeprefix(f"Comm.{name}."))
    return stages


def test_the_timeline_has_every_stage_of_the_chosen_steps(job, engine):
    job.start([0, 0, 1], servers=1, **engine, **TRACING)
    job.check(job.make.broadcast(10, 0, name="once"))
    for _ in range(4):
        job.check(job.make.push_pull(MIB, name="large"), job.make.push_pull(9, name=WILD_NAME))
    for worker in job.workers:
        worker.wait_to_say("communication traces output done!")
    events = events_of(job, 1)
    assert json.loads((job.folder / "trace/1/comm.json").read_bytes())["traceEvents"] == events
    check_tracks(events)
    totals = [(e["name"], e["args"]["step"]) for e in events if e["tid"] == "total"]
    assert sorted(totals) == [(f"Comm.{n}", s) for n in ('a"b\\c?\u00e9', "large") for s in (2, 3)]
    # Of a machine's ranks, the relay of a partition's lane is the one that takes it across.
    within, across = {"REDUCE", "BROADCAST"}, {"COORDINATE_PUSH", "PUSH", "PULL"}
    first, second, alone = (stages_by_key(events_of(job, r), "large", 3) for r in range(3))
    assert sorted(alone) == list(range(65536, 65536 + len(alone))) and len(alone) >= 4
    assert first.keys() == second.keys() == alone.keys()
    for key, stages in alone.items():
        assert stages == across
        assert (first[key], second[key]) in ((within, across), (across, within))
    job.finish()


def test_calls_that_overlap_get_tracks_and_a_short_run_is_written_at_shutdown(job):
    job.start(2, **TRACING | {"BYTEPS_TRACE_END_STEP": 100})
    job.check(*(job.make.push_pull(MIB // 4) for _ in range(6)))
    job.finish()
    events = events_of(job, 0)
    check_tracks(events)
    assert sorted(e["args"]["step"] for e in events if e["name"] == "Comm.unnamed") == [
        *range(2, 7)
    ]


def files_under(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.json")}


@pytest.mark.parametrize("marker_is_lost", [False, True])
def test_no_run_replaces_or_joins_the_files_of_another(new_job, tmp_path, marker_is_lost):
    trace, counters = tmp_path / "traces", tmp_path / "counters"
    counters.mkdir()

    def run(machines):
        job = new_job()
        folders = {"BYTEPS_TRACE_DIR": trace, "BPSR_COUNTERS_DIR": counters}
        job.start(machines, servers=1, **TRACING, **folders)
        for _ in range(3):
            job.check(job.make.push_pull(9))
        job.shut_down()
        assert [node.exit_status() for node in job.nodes] == [0] * len(job.nodes)
        return files_under(trace), files_under(counters)

    first = run([0, 0])
    assert set(first[0]) == {"rank-0.json", "rank-1.json", "0/comm.json", "1/comm.json"}
    assert set(first[1]) == {"rank-0.json", "rank-1.json", "server-0.json", "scheduler-0.json"}
    for folder in (trace, counters) * marker_is_lost:
        (folder / "run.txt").unlink()
    for before, after in zip(first, run([0, 1, 1]), strict=True):
        assert before.items() < after.items()
        (home,) = {name.split("/")[0] for name in after.keys() - before}
        assert {f"{home}/rank-{rank}.json" for rank in range(3)} < after.keys()
    # Both machines have a local rank 0.
    (later,) = trace.glob("timeline-*")
    for rank, name in enumerate(["0", "machine-1/0", "machine-1/1"]):
        assert (later / name / "comm.json").read_text() == (later / f"rank-{rank}.json").read_text()


def test_machines_with_their_own_disks_each_have_the_paths_of_byteps(job):
    job.settings |= TRACING
    job.use_scheduler(2, 0)
    job.add_scheduler()
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=machine, BYTEPS_TRACE_DIR=f"disk-{machine}")
    job.assemble()
    for _ in range(3):
        job.check(job.make.push_pull(9))
    job.finish()
    for rank in range(2):
        disk = job.folder / f"disk-{rank}"
        assert (disk / "0/comm.json").read_text() == (disk / f"rank-{rank}.json").read_text()


def test_each_generation_has_its_own_files(job):
    job.use_scheduler(3, 0)
    job.settings |= {**TRACING, "BPSR_MIN_SIZE": 2}
    job.add_scheduler()
    for machine in range(3):
        job.add_worker(DMLC_WORKER_ID=machine)
    job.assemble()
    for _ in range(4):
        job.check(job.make.push_pull(9, name="before"))
    job.workers.pop().kill()
    for worker in job.workers:
        worker.start([job.make.push_pull(9)[0]])
        worker.started()
        worker.results()[0].check_failed("REGROUP")
        worker.send("regroup", step=1)
    job.assemble()
    for _ in range(3):
        job.check(job.make.push_pull(9, name="after"))
    job.shut_down()
    (later,) = job.folder.glob("trace/timeline-*")
    for rank in range(2):
        names = {event["pid"] for event in events_of(job, rank)}
        assert "Comm.before" in names and "Comm.after" not in names
        events = json.loads((later / f"rank-{rank}.json").read_bytes())["traceEvents"]
        assert {event["pid"] for event in events} == {"Comm.after"}
    assert len(list(job.folder.rglob("counters-*/rank-*.json"))) == 2


def test_counters_and_a_timeline_may_be_given_one_folder(job):
    job.start(2, **TRACING, BYTEPS_TRACE_DIR=job.folder)
    for _ in range(3):
        job.check(job.make.push_pull(9))
    job.shut_down()
    keys = [list(json.loads(path.read_text()))[-1] for path in job.folder.rglob("rank-*.json")]
    assert sorted(keys) == ["cores", "cores", "traceEvents", "traceEvents"]


def test_names_that_come_late_are_added_to_a_long_timeline(job):
    job.start(2, **TRACING, BYTEPS_PARTITION_BYTES=1024)
    for name in ("early", "late"):
        for _ in range(4):
            job.check(job.make.push_pull(MIB // 8, name=name))
    job.finish()
    events = events_of(job, 0)
    check_tracks(events)
    pulls = collections.Counter(e["pid"] for e in events if e["name"].endswith(".PULL"))
    assert pulls == {"Comm.early": 1024, "Comm.late": 1024}


def test_a_failure_writes_the_timeline_and_logs_the_last_operations(job):
    job.start(2, servers=1, BYTEPS_TRACE_ON=1)
    for number in range(6):
        job.check(job.make.push_pull(10 + number, name=f"done.{number}"))
    survivor, victim = job.workers
    survivor.start([job.make.push_pull(5, name=f"stuck.{number}")[0] for number in range(7)])
    survivor.started()
    victim.kill()
    assert {reply.status for reply in survivor.results()} == {"PEER"}
    outcomes = {event["pid"]: event["args"]["outcome"] for event in events_of(job, 0)}
    assert outcomes == {f"Comm.stuck.{number}": "unfinished" for number in range(7)}
    logged = re.findall(r'last operations: (\w+).*"(.*)" .* of (\d+) float32', survivor.said())
    assert logged[:4] == [("finished", f"done.{n}", str(10 + n)) for n in range(2, 6)]
    assert logged[4:] == [("unfinished", f"stuck.{n}", "5") for n in range(4)]
    assert "and 3 more unfinished" in survivor.said()


@contextlib.contextmanager
def stalled_disk(job):
    """Whoever opens the folder's marker waits for a pipe. Afterwards another run has the folder."""
    marker = job.folder / "trace/run.txt"
    marker.parent.mkdir()
    os.mkfifo(marker)
    yield
    with marker.open("rb+", buffering=0):
        (job.folder / "other").write_text("another run")
        (job.folder / "other").replace(marker)


def late_events_of(job, rank):
    (path,) = job.folder.glob(f"trace/timeline-*/rank-{rank}.json")
    return json.loads(path.read_bytes())["traceEvents"]


def test_a_stalled_disk_delays_only_the_timeline(job):
    names = ("first", "second", "third")
    with stalled_disk(job):
        job.start(2, servers=1, **TRACING)
        for name in names:
            for _ in range(4):
                job.check(job.make.push_pull(9, name=name))
        job.workers[0].shutdown()
        job.workers[1].end_input()
    for rank, worker in enumerate(job.workers):
        assert worker.exit_status() == 0
        assert {event["pid"] for event in late_events_of(job, rank)} == {f"Comm.{n}" for n in names}


def test_a_stalled_disk_loses_neither_a_failure_nor_its_timeline(job):
    with stalled_disk(job):
        job.start(2, BYTEPS_TRACE_ON=1)
        survivor, victim = job.workers
        survivor.start([job.make.push_pull(5, name="stuck")[0]])
        survivor.started()
        victim.kill()
        survivor.results()[0].check_failed("PEER")
        survivor.end_input()
    survivor.exit_status()
    assert [event["args"]["outcome"] for event in late_events_of(job, 0)] == ["unfinished"]


def test_the_first_mismatch_logs_them_too(job):
    job.start(2)
    for _ in range(2):
        job.run([[job.make.push_pull(3 + rank, name="x")[rank]] for rank in range(2)])
    for rank, worker in enumerate(job.workers):
        assert re.findall(r"last operations: failed .* of (\d)", worker.said()) == [str(3 + rank)]
    job.finish()


def test_bad_settings_for_the_timeline_are_errors(job):
    (job.folder / "file").touch()
    worker = job.add_worker(BYTEPS_TRACE_ON=1, BYTEPS_TRACE_DIR="file/trace")
    worker.joined().check_failed("CONFIG", "file/trace: Not a directory; check BYTEPS_TRACE_DIR")
    worker = job.add_worker(BYTEPS_TRACE_ON=1, BYTEPS_TRACE_END_STEP=5)
    worker.joined().check_failed("CONFIG", "END_STEP is 5.*START_STEP, which is 10")


@pytest.mark.parametrize("wanted", ["second", "65536", "0x10000"])
def test_a_sampled_tensor_shows_its_values(job, wanted):
    job.start(2, BYTEPS_DEBUG_SAMPLE_TENSOR=wanted)
    job.check(job.make.push_pull(7, name="first"))
    kinds = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int64"]
    operations = [job.make.push_pull(50, kind, name="second") for kind in kinds]
    for operation in operations:
        job.check(operation)
    job.finish()
    said = job.workers[0].said()
    shown = re.findall(r'"second".*key 65536: after PULL its result runs from (\S+) to (\S+)', said)
    assert '"first"' not in said and said.count("before PULL its input runs") == len(kinds)
    for (call, _), texts in zip(operations, shown, strict=True):
        read = int if np.issubdtype(call.expected.dtype, np.integer) else float
        values = np.array([read(text) for text in texts]).astype(call.expected.dtype)
        assert np.array_equal(values.astype(float), call.expected[[0, -1]].astype(float), True)


@pytest.mark.parametrize("verbosity", [0, 1, 2])
def test_ps_verbose_shows_connections_and_then_frames(job, verbosity):
    job.start(2, servers=1, PS_VERBOSE=verbosity)
    job.check_it_works()
    for node in job.nodes:
        assert ("connects reactor" in node.said()) == (verbosity >= 1)
        assert (" got frame " in node.said()) == (verbosity >= 2)
