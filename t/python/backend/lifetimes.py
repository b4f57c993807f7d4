"""Joining, failing and leaving. Each check has two processes of its own."""

import datetime
import importlib
import json
import os
import pathlib
import signal
import subprocess
import time

import bpsr
import bpsr.torch
import pytest
import torch
import torch.distributed as dist
from bpsr import _current
from bpsr.torch._backend import _rendezvous
from harness import FOLDER, PATIENCE, init, moved_bytes, reserved_port, run_apart
from torch.nn.parallel import DistributedDataParallel

SIZE = 2
PROGRAMS = pathlib.Path(bpsr.__file__).parent / "_built"


def assert_sums(group=None):
    tensor, before = torch.ones(100), moved_bytes()
    dist.all_reduce(tensor, group=group)
    assert tensor.tolist() == [SIZE] * 100 and moved_bytes() == before + tensor.nbytes


def until(condition):
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tcp_listeners():
    """This process's, as the kernel writes their addresses."""
    mine = {os.path.basename(os.path.realpath(fd)) for fd in os.scandir("/proc/self/fd")}
    tables = [table.read_text() for table in pathlib.Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in mine}


def model_and_loss():
    model = DistributedDataParallel(torch.nn.Linear(3, 3))
    return model, model(torch.ones(3)).sum()


def check_destroy_then_init_on_one_store(rank):
    store = dist.FileStore(str(FOLDER / "store-reused"))
    for _ in range(3):
        bpsr.torch.register()
        dist.init_process_group("bpsr", store=store, rank=rank, world_size=SIZE, timeout=PATIENCE)
        assert_sums(dist.new_group())
        assert tcp_listeners() == ({"0100007F"} if rank == 0 else set())
        dist.destroy_process_group()
        assert _current.peek() is None and not tcp_listeners()


def check_destroy_then_init_on_one_port(rank):
    for _ in range(3):
        dist.init_process_group("bpsr", f"tcp://127.0.0.1:{PORT}", PATIENCE, SIZE, rank)
        assert_sums()
        dist.destroy_process_group()


def check_a_meeting_that_broke_off_does_not_mislead_the_next(rank):
    store = dist.FileStore(str(FOLDER / "store-broken"))
    options = {"store": store, "rank": rank, "world_size": SIZE}
    for turn, missing in enumerate((r"ranks \[1\]", "rank 0")):
        if rank == turn:
            with pytest.raises(bpsr.Error, match=missing):
                dist.init_process_group("bpsr", timeout=datetime.timedelta(seconds=0.1), **options)
            store.set(f"turn {turn}", "over")
        store.wait([f"turn {turn}"])
    dist.init_process_group("bpsr", timeout=PATIENCE, **options)
    assert_sums()


def check_a_given_token_stays_out_of_the_store(rank):
    os.environ["BPSR_TOKEN"] = "the given secret"
    init(rank, SIZE, "token")
    assert_sums()
    published = (FOLDER / "store-token").read_bytes()
    assert b'"token": null' in published and b"secret" not in published
    dist.barrier()


def check_the_store_does_not_replace_a_given_token(rank):
    os.environ["BPSR_TOKEN"] = "the given secret"
    put = _rendezvous._Meeting.put

    def altered(self, key, value):
        put(self, key, value | {"token": "another"} if key.endswith("/plan") else value)

    _rendezvous._Meeting.put = altered
    init(rank, SIZE, "altered")
    assert_sums()


def check_groups_under_a_default_group_of_gloo(rank):
    init(rank, SIZE, "gloo", "gloo")
    alone = dist.new_group([1], backend="bpsr")
    if rank == 1:
        dist.barrier(alone)
    assert_sums(dist.new_group(backend="bpsr"))
    dist.destroy_process_group()


def check_the_job_is_shared_with_other_users(rank):
    init(rank, SIZE, "shared")
    job = _current.acquire("another")
    dist.destroy_process_group()
    init(rank, SIZE, "shared-again")
    assert _current.get() is job
    _current.release("another")
    assert_sums()
    dist.destroy_process_group()
    assert not job.is_open


def check_servers_sum_when_a_scheduler_is_named(rank):
    counters = FOLDER / "counters"
    counters.mkdir(exist_ok=True)
    os.environ.update(
        DMLC_PS_ROOT_URI=f"127.0.0.1:{SCHEDULER_PORT}",
        DMLC_NUM_SERVER="2",
        BPSR_TOKEN="the given secret",
        BPSR_COUNTERS_DIR=str(counters),
    )
    names = ["bpsr-sched", "bpsr-server", "bpsr-server"] if rank == 0 else []
    daemons = [subprocess.Popen([PROGRAMS / name]) for name in names]
    try:
        os.environ["DMLC_WORKER_ID"] = str(rank)
        init(rank, SIZE, "servers")
        model = DistributedDataParallel(torch.nn.Linear(1000, 1000), init_sync=False)
        model(torch.full((1000,), rank + 1.0)).sum().backward()
        assert model.module.weight.grad.unique().tolist() == [1.5]
        assert _current.get().info().servers == 2 and moved_bytes() >= 4_000_000
        dist.destroy_process_group()
        assert not any(daemon.wait(PATIENCE.total_seconds()) for daemon in daemons)
    finally:
        for daemon in daemons:
            daemon.kill()
    for number in range(2 if rank == 0 else 0):
        cores = json.loads((counters / f"server-{number}.json").read_text())["cores"]
        assert sum(core["summed_bytes"] for core in cores) > 1_500_000


def check_one_machine_needs_no_named_scheduler(rank):
    os.environ.update(DMLC_PS_ROOT_URI=f"127.0.0.1:{SCHEDULER_PORT}", DMLC_NUM_SERVER="2")
    init(rank, SIZE, "one-machine")
    assert_sums()
    assert _current.get().info().servers == 0


def check_a_timeout_raises_from_backward(rank):
    init(rank, SIZE, "timeout")
    _, loss = model_and_loss()
    if rank == 0:
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.2))
        with pytest.raises(RuntimeError, match="rank 1"):
            loss.backward()
        (FOLDER / "timed-out").touch()
    until((FOLDER / "timed-out").exists)
    with pytest.raises(bpsr.Error):
        dist.barrier()
    dist.destroy_process_group()
    init(rank, SIZE, "after-timeout")
    assert_sums()


def check_a_groups_timeout(rank):
    init(rank, SIZE, "group-timeout")
    group = dist.new_group(timeout=datetime.timedelta(seconds=0.2))
    if rank == 0:
        with pytest.raises(bpsr.Error) as caught:
            dist.all_reduce(torch.ones(1), group=group)
        (FOLDER / "group-timed-out").touch()
        assert caught.value.status.name == "TIMEOUT"
    until((FOLDER / "group-timed-out").exists)
    with pytest.raises(bpsr.Error):
        dist.barrier()


def check_a_dead_peer_raises_from_backward(rank):
    init(rank, SIZE, "dead")
    _, loss = model_and_loss()
    if rank == 1:
        until((FOLDER / "ready").exists)
        os.kill(os.getpid(), signal.SIGKILL)
    pending = dist.irecv(torch.ones(1), 1)
    (FOLDER / "ready").touch()
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()
    with pytest.raises(bpsr.Error) as caught:
        pending.wait()
    assert caught.value.status.name == "PEER"
    dist.destroy_process_group()


check_a_dead_peer_raises_from_backward.exit_codes = [0, -signal.SIGKILL]


def check_an_abort_fails_the_peers(rank):
    init(rank, SIZE, "abort")
    if rank == 0:
        until((FOLDER / "may-abort").exists)
        dist.distributed_c10d._abort_process_group()
        assert not dist.is_initialized() and _current.peek() is None
    else:
        work = dist.barrier(async_op=True)
        (FOLDER / "may-abort").touch()
        with pytest.raises(bpsr.Error, match="aborted"):
            work.wait()


def check_exit_with_operations_and_a_waiting_callback_in_flight(rank):
    init(rank, SIZE, "exit")
    group, entered = dist.new_group(), FOLDER / "entered"

    def wait_for_good(_):
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        entered.touch()
        future.wait()

    if rank == 0:
        dist.barrier(async_op=True).get_future().then(wait_for_good)
        dist.all_reduce(torch.ones(1 << 20), group=group, async_op=True).get_future().then(repr)
        dist.all_reduce(torch.ones(3).to_sparse(), group=group, async_op=True)
        (FOLDER / "attached").touch()
    else:
        dist.irecv(torch.ones(3))
        until((FOLDER / "attached").exists)
        dist.barrier()
    until(entered.exists)


# Rank 0's calls are never matched.
check_exit_with_operations_and_a_waiting_callback_in_flight.exit_codes = [1, 0]


def check_forked_loaders_leave_the_job_alone(rank):
    init(rank, SIZE, "loader")
    dist.barrier(async_op=True).get_future().wait()
    for _ in torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork"):
        assert_sums()


# DDP would import it in each check.
importlib.import_module("torch._dynamo")
with reserved_port() as PORT, reserved_port() as SCHEDULER_PORT:
    run_apart(globals(), SIZE)
