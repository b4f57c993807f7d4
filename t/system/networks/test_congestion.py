"""Which congestion control the kernel says that each end of a lane has."""

import contextlib
import re
import subprocess
import time

import pytest
from harness import RDMA
from hosts import on
from lab import Lab
from lab.lab import LabError
from operations import MIB

SCHEDULER_PORT = 9000

pytestmark = pytest.mark.skipif(bool(RDMA), reason="lanes don't use TCP")


@pytest.fixture
def new_lab():
    """Two hosts whose default is BBR. Named before job, so that it outlives the processes."""
    with contextlib.ExitStack() as labs:

        def build(**links):
            try:
                lab = labs.enter_context(Lab(2, **links))
                lab.set_congestion("bbr")
            except LabError as error:
                pytest.skip(str(error))
            return lab

        yield build


def start(lab, job, **settings):
    job.settings |= {"DMLC_PS_ROOT_URI": lab.address(0), "DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 0}
    job.settings |= {"BPSR_CORES": 1, **settings}
    job.add_scheduler(on(lab, 0))
    for host in range(2):
        job.add_worker(on(lab, host), DMLC_WORKER_ID=host)
    job.assemble()
    job.check(job.make.push_pull(MIB // 16))


def connections(lab):
    """The algorithm at each end of each that the two lanes between the hosts have."""
    found = []
    for host in range(2):
        lanes = f"dst {lab.address(1 - host)} sport != {SCHEDULER_PORT} dport != {SCHEDULER_PORT}"
        command = lab.command(host, ["ss", "-Htni", "state", "established", *lanes.split()])
        found += re.findall(r"^\s+(\w+) ", subprocess.check_output(command, text=True), re.M)
    return found


def algorithms(lab):
    found = connections(lab)
    assert len(found) == 4
    return set(found)


def work_until(lab, job, algorithm):
    deadline = time.monotonic() + 60
    while algorithms(lab) != {algorithm}:
        assert time.monotonic() < deadline, f"not every end came to use {algorithm}"
        job.check(job.make.push_pull(MIB // 4))


def test_a_far_link_keeps_bbr(new_lab, job):
    lab = new_lab(round_trip_ms=8)
    start(lab, job)
    assert algorithms(lab) == {"bbr"}
    job.finish()


def test_a_short_link_has_reno_until_it_loses_packets(new_lab, job):
    lab = new_lab(loss_percent=0)
    start(lab, job)
    work_until(lab, job, "reno")
    lab.set_loss(2)
    work_until(lab, job, "bbr")
    lab.set_loss(0)
    job.finish()


def test_a_lossy_link_gets_bbr_though_that_is_not_the_default(new_lab, job):
    lab = new_lab(round_trip_ms=8, loss_percent=0)
    lab.set_congestion("reno")
    start(lab, job)
    assert algorithms(lab) == {"reno"}
    lab.set_loss(2)
    work_until(lab, job, "bbr")
    lab.set_loss(0)
    job.finish()


def test_without_bbr_a_lossy_link_gets_more_connections(new_lab, job, io):
    lab = new_lab(round_trip_ms=20, loss_percent=0)
    lab.lock_congestion("reno")
    start(lab, job, BPSR_IO=io)
    assert algorithms(lab) == {"reno"}
    lab.set_loss(1)
    deadline = time.monotonic() + 60
    while len(connections(lab)) < 16:
        assert time.monotonic() < deadline, "the lanes didn't widen"
        job.check(job.make.push_pull(MIB // 4))
    job.check(job.make.push_pull(MIB // 4))
    job.finish()


@pytest.mark.parametrize(
    ("setting", "round_trip_ms", "algorithm"), [("system", 0, "bbr"), ("reno", 8, "reno")]
)
def test_the_setting_decides_on_any_link(new_lab, job, setting, round_trip_ms, algorithm):
    lab = new_lab(round_trip_ms=round_trip_ms)
    start(lab, job, BPSR_TCP_CONGESTION=setting)
    assert algorithms(lab) == {algorithm}
    job.finish()
