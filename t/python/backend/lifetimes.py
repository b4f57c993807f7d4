"""Joining, failing and leaving. Each check has two processes of its own."""

import datetime
import importlib
import json
import os
import pathlib
import signal
import time

import bpsr
import bpsr.torch
import pytest
import torch
import torch.distributed as dist
from bpsr import _current, _job
from bpsr.torch._backend import _sends
from harness import (
    FOLDER,
    IS_DISPATCHED,
    PATIENCE,
    init,
    moved_bytes,
    needs_the_dispatcher,
    run_apart,
    until,
)
from processes import Processes, wait_for_success
from torch.nn.parallel import DistributedDataParallel

SIZE = 2
PROGRAMS = pathlib.Path(bpsr.__file__).parent / "_built"


def assert_sums(group=None):
    tensor, before = torch.ones(100), moved_bytes()
    dist.all_reduce(tensor, group=group)
    assert tensor.tolist() == [SIZE] * 100 and moved_bytes() == before + tensor.nbytes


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
        if IS_DISPATCHED:
            assert_sums(dist.split_group(split_ranks=[[1, 0]]))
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


def check_groups_under_a_default_group_of_gloo(rank):
    init(rank, SIZE, "gloo", "gloo")
    alone = dist.new_group([1], backend="bpsr")
    if rank == 1:
        dist.barrier(alone)
    assert_sums(dist.new_group(backend="bpsr"))
    assert not hasattr(dist.group.WORLD, "job")
    dist.destroy_process_group()


def check_a_backend_for_each_device(rank):
    needs_the_dispatcher()
    init(rank, SIZE, "devices", "cpu:bpsr,cuda:gloo")
    assert_sums()
    assert isinstance(dist.group.WORLD._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)
    other = dist.new_group(backend="cpu:gloo,cuda:bpsr")
    tensor, before = torch.ones(1), other.job.info().operations
    dist.all_reduce(tensor, group=other)
    assert tensor == SIZE and other.job.info().operations == before
    dist.destroy_process_group()
    assert _current.peek() is None


def check_a_bound_device(rank):
    needs_the_dispatcher()
    store, device = dist.FileStore(str(FOLDER / "store-bound")), torch.device("cpu", 0)
    dist.init_process_group("bpsr", store=store, rank=rank, world_size=SIZE, device_id=device)
    dist.new_group([1])
    assert_sums(dist.new_group())


def check_torchs_detailed_debugging(rank):
    needs_the_dispatcher()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    init(rank, SIZE, "detail")
    assert_sums()
    assert dist.group.WORLD.job is _current.get()
    model_and_loss()[1].backward()
    with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
        dist.all_reduce(torch.ones(1 + rank))
    dist.destroy_process_group()
    assert _current.peek() is None


def leave_early(rank, name, leave):
    """Rank 1 leaves before rank 0 has made any of the calls, and the job gives it no grace."""
    _job._GRACE_S = 0
    init(rank, SIZE, name)
    group, other, leaving = dist.new_group(), dist.new_group(), FOLDER / f"leaving-{name}"
    if rank == 0:
        until(leaving.exists)
        time.sleep(0.2)
    told, summed, later, last, sent = torch.full((5, 3), rank + 1.0)
    sparse = torch.ones(3).to_sparse()

    def follow(_):
        dist.all_reduce(later, group=other)

    def follow_all(_):
        time.sleep(0.1)
        dist.all_reduce(last, group=group)

    works = [
        dist.broadcast(told, 1, group, async_op=True),
        dist.all_reduce(sparse, group=group, async_op=True),
        dist.all_reduce(summed, group=group, async_op=True).get_future().then(follow),
        dist.isend(sent, 0, group) if rank else dist.irecv(sent, 1, group),
    ]
    works.append(torch.futures.collect_all([works[0].get_future()]).then(follow_all))
    if rank == 1:
        dist.irecv(torch.ones(1), 0, group, tag=9)
        leaving.touch()
        leave(group)
    else:
        for work in works:
            work.wait()
        results = told, summed, later, last, sent, sparse
        assert [each[0] for each in results] == [2, 3, 3, 3, 2, 2]


def check_destroy_finishes_what_the_peers_need(rank):
    leave_early(rank, "destroy", lambda _: dist.destroy_process_group())


def check_exit_finishes_what_the_peers_need(rank):
    leave_early(rank, "ending", lambda _: None)


def check_destroying_one_group_finishes_what_the_peers_need(rank):
    def leave(group):
        dist.destroy_process_group(group)
        assert not any(call.operation != "receive" for call in _current.get()._in_flight.values())

    leave_early(rank, "subgroup", leave)


def check_destroy_waits_no_longer_than_the_timeout(rank):
    init(rank, SIZE, "bounded")
    group = dist.new_group(timeout=datetime.timedelta(seconds=0.2))
    if rank == 0:
        dist.isend(torch.ones(1), 1, group)
        dist.destroy_process_group(group)
    assert_sums()
    dist.destroy_process_group()


# Nobody reads the send's failure.
check_destroy_waits_no_longer_than_the_timeout.exit_codes = [1, 0]


def check_sends_that_nobody_receives_do_not_hold_each_other_up(rank):
    """Were they waited out, they would time out unread, and the exit codes would be 1."""
    _job._GRACE_S, _sends._BEFORE_ASKING_S = 0, 0.05
    init(rank, SIZE, "unreceived")
    both, *one_way = (dist.new_group(timeout=PATIENCE) for _ in range(3))
    dist.isend(torch.ones(1), 1 - rank, both)
    dist.destroy_process_group(both)
    dist.barrier()
    dist.isend(torch.ones(1), 1 - rank, one_way[rank])
    dist.destroy_process_group()


def check_a_rank_that_leaves_one_group_may_yet_receive_in_another(rank):
    _job._GRACE_S, _sends._BEFORE_ASKING_S = 0, 0
    init(rank, SIZE, "relayed")
    groups, tensor = [dist.new_group(timeout=PATIENCE) for _ in range(2)], torch.ones(1)
    work = dist.isend(torch.full((1,), 5.0), 1 - rank, groups[rank])
    if rank == 0:
        time.sleep(0.2)
        dist.recv(tensor, 1, groups[1])
    dist.destroy_process_group(groups[rank])
    assert work.is_completed() and work.is_success()
    if rank == 1:
        time.sleep(0.2)
        dist.recv(tensor, 0, groups[0])
    assert tensor == 5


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
    with Processes() as processes:
        daemons = [processes.spawn(PROGRAMS / name) for name in names]
        os.environ["DMLC_WORKER_ID"] = str(rank)
        init(rank, SIZE, "servers")
        model = DistributedDataParallel(torch.nn.Linear(1000, 1000), init_sync=False)
        model(torch.full((1000,), rank + 1.0)).sum().backward()
        assert model.module.weight.grad.unique().tolist() == [1.5]
        assert _current.get().info().servers == 2 and moved_bytes() >= 4_000_000
        dist.destroy_process_group()
        wait_for_success(daemons)
    for number in range(2 if rank == 0 else 0):
        cores = json.loads((counters / f"server-{number}.json").read_text())["cores"]
        assert sum(core["summed_bytes"] for core in cores) > 1_500_000


def check_destroy_then_init_at_daemons_that_persist(rank):
    os.environ.update(
        DMLC_PS_ROOT_URI=f"127.0.0.1:{SCHEDULER_PORT}",
        DMLC_NUM_SERVER="1",
        BPSR_TOKEN="the given secret",
    )
    names = ["bpsr-sched", "bpsr-server"] if rank == 0 else []
    with Processes() as processes:
        for name in names:
            processes.spawn(PROGRAMS / name, "--persist")
        os.environ["DMLC_WORKER_ID"] = str(rank)
        for turn in range(2):
            init(rank, SIZE, f"persisting-{turn}")
            assert_sums()
            assert _current.get().info().servers == 1
            dist.destroy_process_group()
        (FOLDER / f"persisted-{rank}").touch()
        until((FOLDER / f"persisted-{1 - rank}").exists)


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
with Processes() as holder:
    PORT, SCHEDULER_PORT = holder.reserve_port(), holder.reserve_port()
    run_apart(globals(), SIZE)
