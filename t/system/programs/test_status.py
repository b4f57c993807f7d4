"""bpsr-status and the metrics, on jobs that are idle, busy, stuck and incomplete."""

import json
import re
import socket
import subprocess
import urllib.error
import urllib.request

import pytest
from harness import wait_until
from metrics import scrape
from operations import MIB
from processes import run

WILD_NAME = 'a"b\\c\x1b[2J\x9b\u202e\u00e9\u6f22'
TAMED_NAME = 'a"b\\c?[2J?????\u00e9\u6f22'


def status(job, *flags, **variables):
    command = [job.build / "bpsr-status", "--interval", "20ms", *flags]
    variables["XDG_CONFIG_HOME"] = job.folder / "config"
    return run(*command, status=None, bare=True, env=variables)


def look(job, node=None):
    result = status(job, "--json", "--pid", (node or job.workers[-1]).pid)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def look_when(job, condition, node=None):
    return wait_until(lambda: condition(seen := look(job, node)) and seen, "the status")


def leave_one_behind(job, late, name="fc1.weight"):
    calls = job.make.push_pull(MIB, name=name)
    for rank, worker in enumerate(job.workers):
        if rank != late:
            worker.start([calls[rank]])
            worker.started()
    return calls[late]


def catch_up(job, late, call):
    job.workers[late].start([call])
    job.workers[late].started()
    job.check_results()
    job.finish()


def test_it_shows_every_node_and_what_each_has_done(job, engine):
    job.start([0, 0, 1], servers=2, **engine, BPSR_TOKEN="a secret")
    job.check(job.make.push_pull(MIB))
    for node in (job.scheduler, job.servers[0], job.workers[0]):
        seen = look(job, node)
        assert seen["running"] and seen["unfinished"] == []
        ranks, servers = seen["nodes"][:3], seen["nodes"][3:]
        assert [rank["pid"] for rank in ranks] == [worker.pid for worker in job.workers]
        assert [rank["machine"] for rank in ranks] == [0, 0, 1]
        assert [rank["totals"]["operation_bytes"] for rank in ranks] == [4 * MIB] * 3
        assert {server["pid"] for server in servers} == {server.pid for server in job.servers}
        assert sum(server["totals"]["summed_bytes"] for server in servers) == 4 * MIB
        assert {(n["state"], n["reactors"]) for n in seen["nodes"]} == {
            ("running", engine["BPSR_CORES"])
        }
    job.check_it_works()


@pytest.mark.parametrize("embedded", [False, True], ids=["daemons", "embedded"])
def test_it_names_the_operation_and_who_is_late_and_names_stay_text(job, embedded):
    job.start(3, embedded=embedded, BPSR_CORES=2)
    call = leave_one_behind(job, 1, WILD_NAME)
    seen = look_when(job, lambda s: [u["late_ranks"] for u in s["unfinished"]] == [[1]])
    assert seen["unfinished"][0]["operation"] == f'operation "{TAMED_NAME}" (call 1)'
    assert seen["unfinished"][0]["description"] == f"a push-pull (sum) of {MIB} float32"
    assert [node["operations_in_flight"] for node in seen["nodes"]] == [1, 0, 1]
    assert sum(node["held_bytes"] for node in seen["nodes"]) > 0
    table = status(job, "--pid", job.workers[0].pid).stdout
    assert re.search(rf"{re.escape(TAMED_NAME)}.*; late: rank 1 \(", table)
    catch_up(job, 1, call)


def test_many_waits_for_one_rank_hide_no_other(job):
    job.start(3, servers=1, BPSR_CORES=1, BPSR_EMBED_SERVER=0)
    many = [job.make.barrier(name=f"many.{number}") for number in range(40)]
    for rank in (0, 1):
        job.workers[rank].start([calls[rank] for calls in many])
        job.workers[rank].started()
    look_when(job, lambda seen: seen["nodes"][3]["totals"]["slots"] == 40)
    leave_one_behind(job, 1)
    look_when(job, lambda s: {(1,), (2,)} <= {tuple(u["late_ranks"]) for u in s["unfinished"]})


def test_a_stopped_node_is_silent_and_a_leaver_has_left(job):
    job.start(3, servers=3)
    job.shut_down(job.workers[:1])
    job.workers[1].stop()
    states = [node["state"] for node in look(job)["nodes"]]
    assert states == ["left", "silent", *["running"] * 4]
    job.workers[1].resume()
    look_when(job, lambda seen: seen["nodes"][1]["state"] == "running")


def test_an_incomplete_job_shows_who_is_missing(job):
    job.use_scheduler(machines=2, servers=1)
    job.add_scheduler().wait_to_say("listening")
    job.add_worker(DMLC_WORKER_ID=0)
    seen = look_when(job, lambda seen: seen["nodes"], job.scheduler)
    assert not seen["running"] and re.search("worker 1.*1 of 1 server", seen["missing"])
    job.add_server()
    job.add_worker(DMLC_WORKER_ID=1)
    job.assemble()
    job.check_it_works()


def test_from_elsewhere_it_needs_the_token(job):
    job.start(2, BPSR_TOKEN="a secret")
    flags = ["-S", f"127.0.0.1:{job.settings['DMLC_PS_ROOT_PORT']}"]
    flags += ["--job-id", job.settings["BPSR_JOB_ID"]]
    assert "2 ranks and 0 servers" in status(job, *flags, BPSR_TOKEN="a secret").stdout
    for wrong in ({}, {"BPSR_TOKEN": "a guess"}):
        result = status(job, *flags, **wrong)
        assert result.returncode != 0 and not result.stdout and "token" in result.stderr
    job.check_it_works()


def test_watching_gives_rates_and_loads_until_the_job_ends(job, processes):
    job.start(2, servers=2)
    command = [job.build / "bpsr-status", "-wj", "-i", "200ms", "-p", job.scheduler.pid]
    watcher = processes.spawn(*command, stdout=subprocess.PIPE)
    lines = [json.loads(watcher.process.stdout.readline())]
    job.check(job.make.push_pull(MIB))
    while sum(n["totals"]["summed_bytes"] for n in lines[-1]["nodes"]) < 4 * MIB:
        lines.append(json.loads(watcher.process.stdout.readline()))
    job.finish()
    said = watcher.finish().stderr
    assert said.endswith(" has ended\n")
    assert "error" not in said
    for before, now in zip(lines, lines[1:], strict=False):
        for old, new in zip(before["nodes"], now["nodes"], strict=True):
            summed = new["totals"]["summed_bytes"] - old["totals"]["summed_bytes"]
            assert (summed > 0) == (new["per_second"]["summed_bytes"] > 0) == (new["load"] > 0)
    assert sum(node["load"] for node in lines[-1]["nodes"]) == pytest.approx(1, abs=0.001)


def test_a_process_outside_any_job_is_an_error(job):
    job.start(1)
    job.finish()
    result = status(job, "--pid", job.workers[0].pid)
    assert result.returncode == 1 and "is in no job" in result.stderr
    assert status(job, "--interval", "soon").returncode == 2


@pytest.mark.parametrize("embedded", [False, True], ids=["daemons", "embedded"])
def test_metrics_follow_the_job(job, embedded):
    port = job.reserve_port()
    job.start(3, embedded=embedded, BPSR_METRICS_PORT=port, BPSR_TOKEN="a secret")
    host = job.workers[0] if embedded else job.scheduler
    assert ("127.0.0.1", port) in host.listening()
    job.check(job.make.push_pull(MIB), job.make.barrier())
    metrics = scrape(port)
    assert metrics["bpsr_running", None, None] == 1 and metrics["bpsr_nodes", "rank", None] == 3
    assert [metrics["bpsr_operations_total", "rank", rank] for rank in "012"] == [2] * 3
    assert [metrics["bpsr_pushed_bytes_total", "rank", rank] for rank in "012"] == [4 * MIB] * 3
    assert sum(metrics["bpsr_summed_bytes_total", "rank", rank] for rank in "012") == 4 * MIB
    call = leave_one_behind(job, 2)
    wait_until(
        lambda: [scrape(port)["bpsr_late_seconds", "rank", r] > 0 for r in "012"] == [0, 0, 1],
        "the late rank to show",
    )
    with pytest.raises(urllib.error.HTTPError, match="404"):
        scrape(port, "/")
    catch_up(job, 2, call)


def test_the_metrics_of_a_pool_show_every_job_or_the_one_that_is_asked_for(job):
    port = job.reserve_port()
    job.use_scheduler(machines=None, servers=0)
    job.settings |= {"BPSR_JOB_ID": None, "BYTEPS_FORCE_DISTRIBUTED": 1}
    job.add_scheduler(BPSR_PERSIST=1, BPSR_METRICS_PORT=port)
    for name, size in [("one", 1), ("two & more", 2)]:
        for rank in range(size):
            job.add_worker(RANK=rank, WORLD_SIZE=size, BPSR_JOB_ID=name)
    for worker in job.workers:
        worker.joined().check()
    assert scrape(port)["bpsr_jobs", None, None] == 2
    assert scrape(port, job="one")["bpsr_nodes", "rank", None] == 1
    assert scrape(port, job="two & more")["bpsr_nodes", "rank", None] == 2
    for query, size in [("one", 1), ("two%20%26%20more", 2)]:
        metrics = scrape(port, f"/metrics?job={query}")
        assert metrics["bpsr_nodes", "rank", None] == size
        assert metrics["bpsr_node_up", "rank", str(size - 1)] == 1


def test_idle_connections_to_the_metrics_are_bounded(job):
    port = job.reserve_port()
    job.start(2, BPSR_METRICS_PORT=f"127.0.0.1:{port}")
    idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(200)]
    try:
        assert scrape(port)["bpsr_running", None, None] == 1
        assert len(job.scheduler.descriptors()) < 160
    finally:
        for connection in idle:
            connection.close()
    job.check_it_works()


def test_a_client_that_reads_no_metrics_is_made_to_wait(job):
    port = job.reserve_port()
    job.start(1, BPSR_METRICS_PORT=port)
    requests = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 30000
    with socket.create_connection(("127.0.0.1", port), 1) as client, pytest.raises(OSError):
        for _ in range(100):
            client.sendall(requests)
    job.check_it_works()


def test_a_bad_or_taken_metrics_port_is_an_error(job):
    job.use_scheduler(machines=1, servers=0)
    job.add_scheduler(BPSR_METRICS_PORT="often").check_failed('BPSR_METRICS_PORT is "often"')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = job.add_worker(BPSR_METRICS_PORT=taken.getsockname()[1])
        worker.joined().check_failed("CONFIG", "in use; change BPSR_METRICS_PORT")
