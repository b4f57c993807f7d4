"""Usage: ranks.py RANK [ADDRESS ADDRESS]  One of two ranks, on one machine or on those two."""

import contextlib
import datetime
import itertools
import os
import pathlib
import socket
import sys
import threading
from unittest import mock

import bpsr
import bpsr.torch
import pytest
import torch
import torch.distributed as dist
from bpsr import _current
from processes import Processes

PATIENCE = datetime.timedelta(seconds=60)
SCHEDULER = pathlib.Path(bpsr.__file__).parent / "_built" / "bpsr-sched"
RANK, ADDRESSES = int(sys.argv[1]), sys.argv[2:]
FILES = dist.FileStore(os.path.abspath("store"))
numbers = itertools.count()


def listeners():
    """This process's, as (host, port). The host is "*" for every address."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            each = socket.socket(fileno=fd)
            try:
                listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and each.family != socket.AF_UNIX:
                    host, port, *_ = each.getsockname()
                    found.add(("*" if host in ("::", "0.0.0.0") else host, port))
            finally:
                each.detach()
    return found


@contextlib.contextmanager
def joined(store=FILES, timeout=PATIENCE, **variables):
    """Gives what bpsr listens on, once it has summed."""
    store, before = dist.PrefixStore(str(next(numbers)), store), listeners()
    with mock.patch.dict(os.environ, variables):
        try:
            dist.init_process_group("bpsr", store=store, rank=RANK, world_size=2, timeout=timeout)
        except bpsr.Error:
            # torch has counted the group, on each rank that got that far.
            dist.distributed_c10d._world.group_count = 0
            raise
    tensor = torch.full((1000,), RANK + 1.0)
    dist.all_reduce(tensor)
    assert tensor.unique().tolist() == [3]
    yield listeners() - before
    dist.barrier()
    dist.destroy_process_group()


def hosts_of(found):
    return {host for host, _ in found}


def check_values_as_files_give_them():
    for nothing in ('""', "\r", " "):
        with joined(BPSR_TOKEN=nothing, BPSR_TOKEN_FILE=nothing, DMLC_PS_ROOT_URI=nothing):
            assert _current.setting("BPSR_LAUNCH_TOKEN") == "(hidden)"
    with joined(BPSR_TOKEN="'given'\r" if RANK else "given"):
        assert _current.setting("BPSR_LAUNCH_TOKEN") == ""
    with pytest.raises(bpsr.Error, match=r"rank 1 was\b\D*token\D*rank 0"):
        joined(BPSR_TOKEN="given" * RANK).__enter__()


def check_one_machine():
    with joined(DMLC_NODE_HOST="198.18.0.1") as found:
        assert hosts_of(found) == ({"127.0.0.1"} if RANK == 0 else set())
    for off in ("0\r", "'Off'", "NO "):
        with joined(
            DMLC_PS_ROOT_URI="127.0.0.1:1",
            BYTEPS_FORCE_DISTRIBUTED=off,
            DMLC_NUM_WORKER="01",
            DMLC_WORKER_ID="+0",
        ):
            pass


def check_torchs_timeout_governs_the_join():
    with Processes() as daemons:
        if RANK == 0:
            FILES.set("port", str(daemons.reserve_port()))
        address = f"127.0.0.1:{int(FILES.get('port'))}"
        variables = {"DMLC_PS_ROOT_URI": address, "BYTEPS_FORCE_DISTRIBUTED": "'Yes'\r"}
        with pytest.raises(bpsr.Error, match=r"within 1 s") as late:
            joined(timeout=datetime.timedelta(seconds=1), **variables).__enter__()
        assert late.value.status == bpsr.Status.TIMEOUT
        assert "BPSR_JOIN_TIMEOUT" not in str(late.value)
        FILES.set(f"timed out {RANK}", "")
        FILES.wait(["timed out 0", "timed out 1"])

        # The scheduler must not inherit what joined sets meanwhile.
        unset = dict.fromkeys([*variables, "BPSR_JOIN_TIMEOUT"])
        command = [SCHEDULER, "--listen", address]
        starter = threading.Timer(0.5, daemons.spawn, command, {"env": unset})
        if RANK == 0:
            starter.start()
        with joined(BPSR_JOIN_TIMEOUT="0.1", **variables):
            assert _current.setting("BPSR_LAUNCH_TOKEN") == ""
        if RANK == 0:
            starter.join()
            daemons.nodes[0].finish()


def store_on(host):
    # As where /etc/hosts maps a machine's own name to loopback.
    name = "localhost" if host == RANK else ADDRESSES[host]
    return dist.TCPStore(name, 29500 + host, 2, host == RANK, PATIENCE)


def check_two_machines():
    """Rank 0's first addresses are one that rank 1 has too, and one from which nothing answers."""
    own = ADDRESSES[RANK]
    stores = store_on(0), store_on(1)
    for store, variables, host in [
        (stores[0], {}, own),
        (stores[1], {}, "*"),
        (FILES, {}, "*"),
        (FILES, {"DMLC_INTERFACE": "'eth0'\r"}, own),
        (FILES, {"DMLC_NODE_HOST": f'"{own}:19001"', "BPSR_PORT": "19000\r"}, own),
    ]:
        with joined(store, **variables) as found:
            assert _current.get().info().machines == 2
            assert hosts_of(found) == {host if RANK == 0 else own}, found
    assert {port for _, port in found} == ({19000, 19001} if RANK == 0 else {19001})
    with pytest.raises(bpsr.Error, match='DMLC_INTERFACE is "eth7"'):
        joined(DMLC_INTERFACE="eth7" * (1 - RANK)).__enter__()
    with pytest.raises(bpsr.Error, match=r"29500.*in use.*BPSR_PORT"):
        joined(BPSR_PORT="29500").__enter__()


if ADDRESSES:
    check_two_machines()
    os.environ["DMLC_INTERFACE"] = "eth0"  # Which spares each join the wait for no answer.
else:
    check_one_machine()
    check_torchs_timeout_governs_the_join()
check_values_as_files_give_them()
