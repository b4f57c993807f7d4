"""Jobs across hosts, which are network namespaces: there, any port is free and routes can break."""

import time

import pytest
from facts import about, check_names
from hosts import Relay, block, on
from operations import MIB, by_rank

DAEMONS = 2  # The host of the scheduler and the server.


def launch(lab, job, servers, **server_variables):
    """Two workers, on hosts 0 and 1. The scheduler has its default port."""
    job.settings |= {"DMLC_PS_ROOT_URI": lab.address(DAEMONS), "DMLC_NUM_WORKER": 2}
    job.settings |= {"DMLC_NUM_SERVER": servers}
    job.add_scheduler(on(lab, DAEMONS))
    for _ in range(servers):
        job.add_server(on(lab, DAEMONS), **server_variables)
    for host in range(2):
        job.add_worker(on(lab, host), DMLC_WORKER_ID=host)


def assemble_for_silence(lab, job):
    job.settings["BPSR_PEER_TIMEOUT"] = 2
    launch(lab, job, servers=1)
    job.assemble()


def test_nodes_listen_on_their_route_to_the_scheduler(lab, job):
    launch(lab, job, servers=1)
    job.assemble()
    assert job.scheduler.listening() == [(lab.address(DAEMONS), 9000)]
    for host, node in enumerate(job.workers + job.servers):
        assert [address for address, _ in node.listening()] == [lab.address(host)]
    job.check_it_works()
    assert all(job.total(node, "summed_bytes") for node in ("rank-0", "rank-1", "server-0"))


@pytest.mark.parametrize("how", ["refused", pytest.param("silent", marks=pytest.mark.slow)])
def test_workers_that_cannot_reach_one_another_use_the_servers_and_say_so_once(lab, job, how):
    block(lab, 0, 1, how)
    block(lab, 1, 0, how)
    job.settings["BPSR_PEER_TIMEOUT"] = 4
    launch(lab, job, servers=1)
    job.assemble()
    assert job.facts("embedded_servers") == [0, 0]
    job.check_it_works()
    assert job.total("rank-*", "summed_bytes") == 0
    lines = [line for node in job.nodes for line in node.said().splitlines() if "warning" in line]
    assert len(lines) == 1
    check_names(lines[0], "can't reach", "only.*servers")


def test_workers_that_cannot_reach_one_another_and_have_no_server_say_what_to_do(lab, job):
    block(lab, 0, 1, "refused")
    launch(lab, job, servers=0)
    causes = [about("rank 0", "reach " + about("rank 1", f"{lab.address(1)}:")), "bpsr-server"]
    for worker in job.workers:
        worker.joined().check_failed("PEER", *causes)
        assert worker.exit_status() == 0
    job.scheduler.check_failed(*causes)


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_a_launchers_hosts_are_the_machines_and_rank_0_derives_its_port(lab, job, launcher):
    hosts = [0, 1, 0, 1, 1]
    for rank, host in enumerate(hosts):
        local_rank = hosts[:rank].count(host)
        if launcher == "torchrun":
            variables = {"RANK": rank, "WORLD_SIZE": 5, "LOCAL_RANK": local_rank}
            variables |= {"LOCAL_WORLD_SIZE": hosts.count(host)}
            variables |= {"MASTER_ADDR": lab.address(0), "MASTER_PORT": 29500}
        else:
            network = lab.address(0).rpartition(".")[0]
            variables = {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 5}
            variables |= {"SLURM_LOCALID": local_rank, "SLURM_JOB_ID": 4711, "SLURM_STEP_ID": 0}
            variables |= {"SLURM_STEP_NODELIST": f"{network}.[1-2]", "SLURM_STEP_NUM_NODES": 2}
        job.add_worker(on(lab, host), **variables)
    job.assemble(hosts)
    assert all(abs(port - 29500) > 100 for _, port in job.workers[0].listening())
    job.check_it_works()


@pytest.mark.slow
def test_a_host_that_is_cut_off_is_named_by_the_rest(lab, job):
    assemble_for_silence(lab, job)
    lab.cut(1)
    (ours,), (theirs,) = job.run([[call] for call in job.make.push_pull(1_000_000)])
    causes = [rf"rank 1 \([^)]*{lab.address(1)}", "BPSR_PEER_TIMEOUT"]
    ours.check_failed("PEER", *causes)
    theirs.check_failed("PEER", "BPSR_PEER_TIMEOUT")
    job.shut_down()
    for daemon in job.daemons:
        daemon.check_failed(*causes)


def check_link_is_blamed(job, *causes):
    (one,), (other,) = job.run([[call] for call in job.make.push_pull(MIB)])
    causes += ("link.*both.*alive", "firewall")
    for reply in (one, other):
        reply.check_failed("PEER", *causes)
    verdicts = {reply.error for reply in job.shut_down()}
    assert len(verdicts) == 1
    for daemon in job.daemons:
        daemon.check_failed(*causes)


@pytest.mark.slow
def test_a_silent_link_between_two_live_nodes_is_named_by_both_ends(lab, job):
    assemble_for_silence(lab, job)
    block(lab, 0, 1, "silent")
    check_link_is_blamed(job, *(f"{lab.address(r)}, pid {job.workers[r].pid}" for r in range(2)))


def test_a_link_that_a_gateway_resets_is_resumed(lab, job):
    outer = (lab.address(0), 19001)
    with Relay(outer, (lab.address(DAEMONS), 9001), lab.namespace(0)) as gateway:
        launch(lab, job, servers=1, DMLC_NODE_HOST=f"{outer[0]}:{outer[1]}", DMLC_PORT=9001)
        job.assemble()
        gateway.reset()
        job.check(job.make.push_pull(MIB))
        job.finish()
    assert job.total("rank-*", "connections_resumed") >= 2
    assert job.total("server-0", "summed_bytes") > 0


@pytest.mark.slow
@pytest.mark.parametrize("host", [0, DAEMONS])
def test_a_link_that_flaps_for_longer_than_the_peer_timeout_in_all_fails_nothing(lab, job, host):
    job.settings["BPSR_PEER_TIMEOUT"] = 5
    launch(lab, job, servers=1)
    job.assemble()
    for _ in range(4):
        job.submit(by_rank([job.make.push_pull(MIB)]))
        lab.cut(host)
        time.sleep(1.5)
        lab.mend(host)
        job.check_results()
    job.finish()
    assert "goes on" not in job.scheduler.said()


@pytest.mark.slow
def test_a_server_that_one_machine_cannot_reach_any_more_is_done_without(lab, job):
    job.settings |= {"DMLC_PS_ROOT_URI": lab.address(0), "BPSR_PEER_TIMEOUT": 3}
    job.settings |= {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1}
    job.add_scheduler(on(lab, 0))
    job.add_server(on(lab, DAEMONS))
    for host in range(2):
        job.add_worker(on(lab, host), DMLC_WORKER_ID=host)
    job.assemble()
    job.check(job.make.push_pull(MIB))
    block(lab, 1, DAEMONS, "silent")
    job.check(job.make.push_pull(MIB), job.make.barrier())
    job.scheduler.wait_to_say("goes on, although.*server 0")
    assert [reply.status for reply in job.shut_down()] == ["OK"] * 2


@pytest.mark.slow
def test_a_full_link_never_looks_like_death(lab, job):
    """The tensor needs twice the peer timeout to cross the scheduler's and the server's link."""
    job.settings |= {"BPSR_PEER_TIMEOUT": 2, "BPSR_EMBED_SERVER": 0}
    lab.set_rate(DAEMONS, "16mbit")
    launch(lab, job, servers=1)
    job.assemble()
    job.check(job.make.push_pull(MIB))
    job.finish()
