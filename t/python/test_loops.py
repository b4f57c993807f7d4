"""Seeded training loops with compression, on two machines of two ranks and a server.

They clip, accumulate, scale the loss, follow a schedule, resume, roll back and regroup. On
gradients that the compressor carries exactly, the weights must be one plain process's. On random
ones, they must have the bits of a run that nothing interrupted. TEST_LOOPS=40-999 runs other seeds.
"""

import os

import pytest
from elastic_jobs import loops
from processes import wait_for_success


@pytest.mark.timeout(0)  # Each loop has a deadline of its own.
def test_drawn_loops(cluster, tmp_path):
    cluster.settings |= {
        "BPSR_MIN_SIZE": "4",
        "BYTEPS_LOCAL_SIZE": "2",
        "BPSR_SERVER_SHARE": "100",
    }
    cluster.add_daemon("bpsr-sched", "--workers=2", "--servers=1")
    cluster.add_daemon("bpsr-server")
    first, _, last = os.environ.get("TEST_LOOPS", "0-39").partition("-")
    seeds = range(int(first), int(last or first) + 1)
    ranks = [
        cluster.add_rank(loops.run, tmp_path, seeds, DMLC_WORKER_ID=n // 2, BYTEPS_LOCAL_RANK=n % 2)
        for n in range(4)
    ]
    for _ in seeds:
        failures = [failure for rank in ranks if (failure := rank.news()) is not None]
        assert not failures, "\n".join(failures)
    wait_for_success(ranks)
