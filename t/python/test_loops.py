"""Seeded training loops with compression, on two machines of two ranks and a server.

They clip, accumulate, scale the loss, follow a schedule, resume, roll back and regroup. On
gradients that the compressor carries exactly, the weights must be one plain process's. On random
ones, they must have the bits of a run that nothing interrupted. TEST_LOOPS=40-999 runs other seeds.
"""

from elastic_jobs import loops


def test_drawn_loops(cluster, tmp_path):
    cluster.variables |= {
        "BPSR_MIN_SIZE": "4",
        "BYTEPS_LOCAL_SIZE": "2",
        "BPSR_SERVER_SHARE": "100",
    }
    cluster.start("bpsr-sched", "--workers=2", "--servers=1")
    cluster.start("bpsr-server")
    ranks = [
        cluster.fork(loops.run, tmp_path, DMLC_WORKER_ID=rank // 2, BYTEPS_LOCAL_RANK=rank % 2)
        for rank in range(4)
    ]
    failures = [failure for rank in ranks if (failure := rank.news()) is not None]
    assert not failures, "\n".join(failures)
    assert [rank.exit_status() for rank in ranks] == [0] * 4
