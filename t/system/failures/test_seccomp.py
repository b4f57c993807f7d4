"""Containers that forbid io_uring."""

import errno
import os

import pytest


@pytest.fixture(params=["EPERM", "ENOSYS"])
def error(request):
    return getattr(errno, request.param)


@pytest.fixture
def confined(build, error):
    return [build / "t/system/forbid-uring", str(error)]


def test_io_uring_is_the_first_choice(job, why_no_uring):
    job.start(2, servers=1)
    job.check_it_works()
    assert set(job.cores("*", "io")) == {"libevent" if why_no_uring else "uring"}


def test_every_role_falls_back_to_libevent(job, confined):
    job.start(2, servers=1, prefix=confined, BPSR_CORES=2)
    job.check_it_works()
    assert set(job.cores("*", "io")) == {"libevent"}
    assert not any("warning" in node.said() for node in job.nodes)


def test_a_confined_worker_joins_a_job_on_the_other_back_end(job, confined):
    job.use_scheduler(machines=2, servers=1)
    job.add_scheduler()
    job.add_server()
    job.add_worker(DMLC_WORKER_ID=0)
    job.add_worker(confined, DMLC_WORKER_ID=1)
    job.assemble()
    assert job.facts("io")[1] == "libevent"
    job.check_it_works()


def test_insisting_on_io_uring_is_a_clear_error(job, confined, error):
    job.use_scheduler(machines=2, servers=1)
    job.settings |= {"BPSR_IO": "uring", "BPSR_CORES": 2}
    causes = ["BPSR_IO is uring", os.strerror(error), "libevent"]
    job.add_scheduler(confined).check_failed(*causes)
    job.add_server(confined).check_failed(*causes)
    worker = job.add_worker(confined, DMLC_WORKER_ID=0)
    worker.joined().check_failed("CONFIG", *causes)
    assert worker.exit_status() == 0
