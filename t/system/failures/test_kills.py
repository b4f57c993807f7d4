"""Kills a random process of a random job at a random moment.

TEST_KILLS=200 makes it a soak, and TEST_SEED=N gives other jobs and moments.
"""

import os
import random
import time

import pytest
from facts import about, check_names
from harm import SHAPES, last_word, launch, wait_until_running

KILLS = int(os.environ.get("TEST_KILLS", len(SHAPES) * 2))
SEED = os.environ.get("TEST_SEED", "1")


def own_files(job):
    """What the job's processes have open that could outlive them."""
    logs = {os.readlink(f"/proc/{node.pid}/fd/{fd}") for node in job.nodes for fd in (1, 2)}
    return {
        path
        for node in job.nodes
        for path in set(node.descriptors()) - logs
        if path.startswith("/")
        and not path.startswith(("/memfd:", "/dev/infiniband/", str(job.folder)))
    }


@pytest.mark.parametrize("number", range(KILLS))
def test_survivors_of_a_kill_end_in_order_with_one_cause(job, why_no_uring, number):
    draw = random.Random(f"{SEED}-{number}")
    shape = list(SHAPES)[number % len(SHAPES)]
    moment = draw.choice(["starting", "running", "running", "running", "ending"])
    job.settings |= {
        "BPSR_IO": draw.choice(["libevent", "libevent" if why_no_uring else "uring"]),
        "BPSR_CORES": draw.choice([1, 1, 2, 3]),
        "BPSR_SHM": draw.choice([0, 1, 1, 1]),
        "BPSR_COUNTERS_DIR": None,
    }
    if moment == "starting":
        job.settings["BPSR_JOIN_TIMEOUT"] = 2  # The victim may never have joined.
    if moment == "ending":
        job.settings["TRAINER_STEPS"] = 2
    launch(job, shape)
    # A job that runs outlives its daemons.
    ranks = [node for node in job.nodes if "trainer" in node.name]
    victim = draw.choice(job.nodes if moment == "ending" else ranks)
    if moment != "starting":
        wait_until_running(job)
    if moment == "running":
        assert own_files(job) == set()
    time.sleep(draw.uniform(0, 0.1 if moment == "running" else 0.015))
    killed_at = time.monotonic()
    victim.kill()

    causes = {last_word(node) for node in job.nodes if node is not victim}
    print(f"{shape}, {moment}, {victim.name}: all ended in {time.monotonic() - killed_at:.3f} s")
    assert list(job.folder.iterdir()) == []
    if moment == "starting":
        assert None not in causes
        return
    if moment == "ending":
        causes.discard(None)
    else:
        assert len(causes) == 1
    hosts_scheduler = victim is job.nodes[0]
    for cause in causes:
        check_names(cause, "lost" if hosts_scheduler else about(f"pid {victim.pid}", "lost"))
        assert not hosts_scheduler or "scheduler" in cause or "rank 0" in cause
