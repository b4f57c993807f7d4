"""bpsr.torch.DiLoCo. diloco/checks.py runs once, for all of its checks."""

import pathlib
import re
import signal

import numpy as np
import pytest
from elastic_jobs import replicas
from processes import wait_for_success
from warm import torchrun

SCRIPT, RANKS = pathlib.Path(__file__).resolve().parent / "diloco" / "checks.py", 4

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def outcomes(torch_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("diloco")
    torchrun(torch_python, folder, SCRIPT, folder, ranks=RANKS, BYTEPS_MIN_COMPRESS_BYTES=0)
    return folder


@pytest.mark.parametrize("check", re.findall(r"^def (check_\w+)", SCRIPT.read_text(), re.MULTILINE))
def test_on_every_rank(outcomes, check):
    for rank in range(RANKS):
        if (outcome := (outcomes / f"{check}.{rank}").read_text()) != "passed":
            pytest.fail(f"rank {rank}: {outcome}", pytrace=False)


def hear(workers, news):
    for worker in workers:
        while worker.news() != news:
            pass


def results_of(workers):
    return [next(news for news in iter(w.news, None) if len(news) > 2) for w in workers]


def lose_one(cluster, every=replicas.EVERY):
    """The scheduler, the server, and two replicas that have lost the third, which was rank 0."""
    cluster.settings |= {"BPSR_MIN_SIZE": 2, "BYTEPS_MIN_COMPRESS_BYTES": 0}
    scheduler = cluster.add_daemon("bpsr-sched", "--workers=3", "--servers=1")
    server = cluster.add_daemon("bpsr-server")
    victim, *workers = (cluster.add_machine(replicas.train, n, every) for n in range(3))
    victim.finish(128 + signal.SIGKILL)
    hear(workers, (2, 1))
    return scheduler, server, workers


def check_end(scheduler, server, veterans, newcomers):
    hear(veterans + newcomers, (len(veterans + newcomers), 1))
    server.kill()
    results = results_of(veterans + newcomers)
    wait_for_success([*veterans, *newcomers, scheduler])
    assert len({weights.tobytes() for *_, weights in results}) == 1
    for first, steps, inner_steps, *_ in results[:2]:
        assert (first, inner_steps) == (0, steps)
    for first, _, _, globals_by_step, _ in results[2:]:
        assert first > replicas.DEATH_STEP
        start = globals_by_step[first]
        nearby = range(first - replicas.EVERY, first + replicas.EVERY)
        assert any(np.array_equal(start, results[0][3].get(step)) for step in nearby)
        assert not np.array_equal(start, results[0][3][0])


def test_losses_cost_no_step_and_a_newcomer_starts_from_the_global_weights(cluster):
    survivors = lose_one(cluster)
    misfit = cluster.add_machine(replicas.train, 5, 1)
    assert "every is 1" in misfit.finish(1).stderr
    check_end(*survivors, [cluster.add_machine(replicas.train, 7)])


def test_a_newcomer_may_be_a_site_whose_ranks_come_one_by_one(cluster, tmp_path):
    survivors = lose_one(cluster)
    cluster.settings["GLOO_SOCKET_IFNAME"] = "lo"
    arguments = (replicas.EVERY, tmp_path / "site")
    check_end(*survivors, [cluster.add_machine(replicas.train, n, *arguments) for n in (6, 7)])


def test_a_loss_is_noticed_between_exchanges(cluster):
    _, server, workers = lose_one(cluster, every=10**6)
    server.kill()
    assert [worker.news() for worker in workers] == [(2, 0)] * 2


def test_a_loss_at_the_start_and_a_newcomer_in_a_finish(cluster):
    cluster.settings["BPSR_MIN_SIZE"] = 1
    scheduler = cluster.add_daemon("bpsr-sched", "--workers=2")
    _, veteran = (cluster.add_machine(replicas.train_in_epochs, n) for n in range(2))
    assert veteran.news() == "add a replica"
    newcomer = cluster.add_machine(replicas.train_in_epochs, 2)
    ends = veteran.news()
    assert (len(ends), newcomer.news()) == (3, ends)
    wait_for_success([veteran, newcomer, scheduler])


def test_a_site_s_ranks_regroup_together(cluster, tmp_path):
    cluster.settings |= {"BPSR_MIN_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}
    scheduler = cluster.add_daemon("bpsr-sched", "--workers=3")
    train = replicas.train_a_site_that_hears_unequally
    *workers, other = (cluster.add_machine(train, n, tmp_path / "site") for n in range(3))
    assert workers[0].news() == "kill the other replica"
    other.kill()
    assert workers[0].news() == workers[1].news()
    wait_for_success([*workers, scheduler])
