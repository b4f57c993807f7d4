"""Memory stays bounded over many steps, with a late rank and with a huge tensor.

Under AddressSanitizer the pools map nothing, and its leak check takes their counter's place.
"""

import pathlib
import re
import time

import pytest
from operations import KIB, MIB

SLAB_BYTES = MIB


def test_pools_do_not_grow_with_the_number_of_steps(new_job, engine):
    pools = []
    for steps in (60, 1500):
        job = new_job()
        job.start(2, servers=1, **engine)
        make = job.make
        operations = [make.push_pull(16 * KIB), make.broadcast(100, 1), make.barrier()]
        job.check(*operations, make.push_pull(10, name="loss"), steps=steps)
        job.finish()
        pools.append(job.cores("*", "pool_bytes"))
    # Which sizes of block a core comes to need depends a little on timing.
    assert max(many - few for few, many in zip(*pools, strict=True)) <= 2 * SLAB_BYTES, pools


@pytest.mark.slow
@pytest.mark.parametrize("collective", ["push_pull", "broadcast"])
def test_a_late_rank_does_not_make_the_others_flood_the_server(job, sanitized, collective):
    size = (32 if sanitized else 256) * MIB
    job.start(2, servers=1, BPSR_EMBED_SERVER=0)
    if collective == "push_pull":
        calls = job.make.push_pull(size, "uint8", in_place=True)
    else:
        calls = job.make.broadcast(size, 0, "uint8")
    for worker, call in zip(job.workers, calls, strict=True):
        time.sleep(0 if worker is job.workers[0] else 1)
        worker.start([call])
        worker.started()
    job.check_results()
    job.finish()
    assert job.total("server-0", "summed_bytes") == size
    assert job.total("server-0", "pool_bytes") <= size / 4 or sanitized


@pytest.mark.slow
def test_a_receiver_that_stalls_does_not_make_the_root_flood_the_server(job, sanitized):
    size = (32 if sanitized else 256) * MIB
    job.start(2, servers=1, BPSR_EMBED_SERVER=0)
    root, receiver = job.workers
    calls = job.make.broadcast(size, 0, "uint8", name="weights")
    barrier = job.make.barrier()
    receiver.start([calls[1], barrier[1]])
    receiver.started()
    root.start([barrier[0]])
    root.started()
    root.results()[0].check()
    receiver.stop()
    root.start([calls[0]])
    root.started()
    time.sleep(1)
    receiver.resume()
    job.check_results()
    job.finish()
    assert job.total("server-0", "pool_bytes") <= size / 4 or sanitized


@pytest.mark.slow
def test_a_tensor_above_four_gibibytes_is_right_to_its_last_element(job, sanitized):
    size = 2**32 + 12_345
    available = re.search(r"MemAvailable:\s*(\d+)", pathlib.Path("/proc/meminfo").read_text())
    if sanitized or int(available[1]) * KIB < 2.5 * size:
        pytest.skip("it needs 10 GiB of free memory, and a build without sanitizers")
    job.start(2, servers=1)
    job.check(job.make.push_pull(size, "uint8", in_place=True))
    job.finish()
    assert job.total("*", "summed_bytes") == size
    assert max(job.cores("*", "pool_bytes")) <= 128 * MIB
