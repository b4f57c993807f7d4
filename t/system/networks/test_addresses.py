"""Nodes find the right addresses on awkward networks. Hosts are network namespaces."""

import socket
import subprocess
import time

import pytest
from facts import check_names
from hosts import Relay, ip, on, with_names

DAEMONS = 2  # The host of the scheduler and the server.
PORT = 9000


def launch(lab, job, root, server=None, worker=None, prefixes=None):
    """Two workers, on hosts 0 and 1. server and worker are variables of theirs."""
    prefixes = [on(lab, host) + (prefixes or {}).get(host, []) for host in range(3)]
    job.settings |= {"DMLC_PS_ROOT_URI": root, "DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1}
    job.add_scheduler(prefixes[DAEMONS])
    job.add_server(prefixes[DAEMONS], **(server or {}))
    for host in range(2):
        job.add_worker(prefixes[host], DMLC_WORKER_ID=host, **(worker or {}))


def check_all_sum(job):
    job.check_it_works()
    assert all(job.total(node, "summed_bytes") for node in ("rank-0", "rank-1", "server-0"))


def hosts_of(node):
    return [host for host, _ in node.listening()]


def test_a_scheduler_at_a_public_address_listens_on_all_its_own_and_says_so(lab, job):
    public = "198.18.0.100"
    ip(lab, 0, f"address add {public}/24 dev eth0")
    with Relay((public, PORT), (lab.address(DAEMONS), PORT), lab.namespace(0)) as gateway:
        launch(lab, job, public)
        job.assemble()
        assert hosts_of(job.scheduler) in (["::"], ["0.0.0.0"])
        check_names(job.scheduler.said(), rf"{public}\D*not\D*this machine")
        job.check_it_works()
    assert len(gateway.streams) == 3
    assert job.total("server-0", "summed_bytes") > 0


def test_a_server_behind_a_forwarded_port_publishes_the_outer_one(lab, job):
    outer, inner = (lab.address(0), 19001), (lab.address(DAEMONS), 9001)
    with Relay(outer, inner, lab.namespace(0)) as gateway:
        server = {"DMLC_NODE_HOST": f"{outer[0]}:{outer[1]}", "DMLC_PORT": inner[1]}
        launch(lab, job, lab.address(DAEMONS), server | {"BPSR_CORES": 1})
        job.assemble()
        assert [port for _, port in job.servers[0].listening()] == [inner[1]]
        check_all_sum(job)
    assert len(gateway.streams) == 2


@pytest.mark.slow
def test_the_schedulers_name_may_resolve_only_later(lab, job, sanitized):
    names = job.folder / "hosts"
    names.write_text("127.0.0.1 localhost\n")
    launch(lab, job, "head.test", prefixes=dict.fromkeys(range(3), with_names(names)))
    began = time.monotonic()
    job.workers[0].wait_to_say(r"head\.test:9000\D*resolve")
    time.sleep(0 if sanitized else max(0, began + 20 - time.monotonic()))
    with names.open("a") as file:
        file.write(f"{lab.address(DAEMONS)} head.test\n")
    job.assemble()
    check_all_sum(job)


@pytest.mark.parametrize("embedded", [False, True], ids=["bpsr-sched", "embedded"])
def test_a_hosts_own_name_may_map_to_loopback(lab, job, embedded):
    head = 0 if embedded else DAEMONS
    prefixes = {}
    for host in range(3):
        names = job.folder / f"hosts-{host}"
        names.write_text(f"{'127.0.1.1' if host == head else lab.address(head)} head.test\n")
        prefixes[host] = with_names(names)
    if embedded:
        job.settings |= {"MASTER_ADDR": "head.test", "MASTER_PORT": 29500, "WORLD_SIZE": 3}
        for host in range(3):
            job.add_worker(on(lab, host) + prefixes[host], RANK=host)
    else:
        launch(lab, job, "head.test", prefixes=prefixes)
    job.assemble()
    job.check_it_works()
    assert job.total("rank-0" if embedded else "server-0", "summed_bytes") > 0


@pytest.fixture
def two_networks(lab):
    """Each host's eth0 leads nowhere, and eth1 to the others. The server's host has an eth2 too."""
    for host in range(3):
        ip(lab, host, "link set eth0 down", "link set eth0 name eth1", "link set eth1 up")
        ip(lab, host, "link add eth0 up type veth peer name void", "link set void up")
        ip(lab, host, f"address add 198.19.0.{host + 1}/24 dev eth0", "route add default dev eth0")
    ip(lab, DAEMONS, "link add eth2 up type bridge", "address add 198.18.0.77/32 dev eth2")
    return lab


@pytest.mark.parametrize(
    ("variables", "published"),
    [
        ({}, "198.18.0.3"),
        ({"DMLC_INTERFACE": "eth2"}, "198.18.0.77"),
        ({"DMLC_NODE_HOST": "198.18.0.77", "DMLC_INTERFACE": "eth0"}, "198.18.0.77"),
    ],
    ids=["route", "interface", "node-host"],
)
def test_with_two_interfaces_nodes_publish_their_route_unless_told(
    two_networks, job, variables, published
):
    lab = two_networks
    launch(lab, job, lab.address(DAEMONS), variables)
    job.assemble()
    for host, worker in enumerate(job.workers):
        assert hosts_of(worker) == [lab.address(host), f"198.19.0.{host + 1}"]
    assert hosts_of(job.servers[0]) == [published, *["198.19.0.3"] * (not variables)]
    check_all_sum(job)


def test_a_missing_interface_is_an_error_that_lists_the_real_ones(two_networks, job):
    launch(two_networks, job, two_networks.address(DAEMONS), worker={"DMLC_INTERFACE": "ib0"})
    causes = ['DMLC_INTERFACE is "ib0"', r"eth0 \(198\.19\.0\.\d\)", r"eth1 \(198\.18\.0\.\d\)"]
    for worker in job.workers:
        worker.joined().check_failed("CONFIG", *causes)
    for daemon in job.daemons:
        daemon.check_failed(*causes)


def test_a_firewall_need_admit_only_the_schedulers_and_the_servers_ports(lab, job):
    try:  # TCP goes by its number, since a bare system has no /etc/protocols.
        for host in range(3):
            for end in ("dport", "sport"):
                ip(lab, host, f"rule add pref 1 ipproto 6 {end} {PORT}-{PORT + 1} lookup main")
            ip(lab, host, "rule add pref 2 ipproto 6 prohibit")
    except subprocess.CalledProcessError:
        pytest.skip("this kernel can't route by port")
    launch(lab, job, lab.address(DAEMONS), {"DMLC_PORT": PORT + 1})
    job.assemble()
    job.check_it_works()
    assert job.total("rank-*", "summed_bytes") == 0


def test_a_job_runs_with_ipv6_alone(lab, job):
    if not socket.has_ipv6:
        pytest.skip("this machine has no IPv6")
    addresses = [f"2001:db8::{host + 1}" for host in range(3)]
    for host, address in enumerate(addresses):
        ip(lab, host, "-4 address flush dev eth0", "-4 address flush dev lo")
        try:
            ip(lab, host, f"address add {address}/64 dev eth0 nodad")
        except subprocess.CalledProcessError:
            pytest.skip("this kernel has no IPv6")
    launch(lab, job, f"[{addresses[DAEMONS]}]:{PORT}", {"DMLC_INTERFACE": "eth0"})
    job.assemble()
    assert [hosts_of(node) for node in job.workers + job.servers] == [[a] for a in addresses]
    check_all_sum(job)
