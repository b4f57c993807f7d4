"""Links spread over the cards that hosts have. Hosts are network namespaces."""

import time

import pytest
from harness import RDMA
from hosts import ip, on
from lab import Lab
from operations import MIB

pytestmark = pytest.mark.skipif(bool(RDMA), reason="lanes don't use TCP")


@pytest.fixture
def cards():
    """Three hosts of three cards. Named before job, so that it outlives the processes."""
    if reason := Lab.why_unavailable():
        pytest.skip(reason)
    with Lab(3, "400mbit", cards=3) as lab:
        yield lab


def start(lab, job, servers=0, **settings):
    job.settings |= {"DMLC_PS_ROOT_URI": lab.address(0), "DMLC_NUM_WORKER": 2}
    job.settings |= {"DMLC_NUM_SERVER": servers, "BPSR_CORES": 1, **settings}
    job.add_scheduler(on(lab, 0))
    for _ in range(servers):
        job.add_server(on(lab, 2))
    for host in range(2):
        job.add_worker(on(lab, host), DMLC_WORKER_ID=host)
    job.assemble()


def shares(lab, job, host=0):
    """Of what the host sends for a sum, by card."""
    before = [lab.sent_bytes(host, card) for card in range(3)]
    job.check(job.make.push_pull(2 * MIB))
    sent = [lab.sent_bytes(host, card) - earlier for card, earlier in enumerate(before)]
    return [each / sum(sent) for each in sent]


def work_until_it_uses(lab, job, wanted, host=0):
    deadline = time.monotonic() + 60
    while [share > 0.05 for share in shares(lab, job, host)] != wanted:
        assert time.monotonic() < deadline, f"it never came to use the cards {wanted}"


def hosts_of(node):
    return [host for host, _ in node.listening()]


@pytest.mark.parametrize("encrypt", [0, 1])
def test_workers_and_servers_use_every_card(cards, job, io, encrypt):
    start(cards, job, servers=1, BPSR_IO=io, BPSR_ENCRYPT=encrypt)
    for host in (0, 2):
        work_until_it_uses(cards, job, [True] * 3, host)
    job.finish()
    assert job.total("*", "connections_resumed") == 0
    assert not any(node.warnings() for node in job.nodes)


@pytest.mark.parametrize(
    ("names", "used"), [("eth0", [True, False, False]), ("'eth0, eth2'\r", [True, False, True])]
)
def test_a_list_of_interfaces_chooses_among_them(cards, job, names, used):
    start(cards, job, DMLC_INTERFACE=names)
    assert hosts_of(job.workers[0]) == [cards.address(0, c) for c in range(3) if used[c]]
    shares(cards, job)
    work_until_it_uses(cards, job, used)
    job.finish()


def test_a_misspelt_name_in_the_list_is_an_error(cards, job):
    job.settings |= {"DMLC_PS_ROOT_URI": cards.address(0), "DMLC_NUM_WORKER": 2}
    job.add_scheduler(on(cards, 0), DMLC_NUM_SERVER=0)
    for host in range(2):
        job.add_worker(on(cards, host), DMLC_WORKER_ID=host, DMLC_INTERFACE="eth0,eht1")
    for worker in job.workers:
        worker.joined().check_failed("CONFIG", '"eth0,eht1"', r"eth1 \(198\.18\.1\.\d\)")


def test_no_server_listens_unasked_on_a_bridge_or_a_public_address(cards, job):
    ip(cards, 0, "address flush dev eth1", "address add 203.0.113.1/24 dev eth1")
    ip(cards, 0, "link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0")
    ip(cards, 0, "link add in up master docker0 type veth peer name out", "link set out up")
    start(cards, job)
    assert hosts_of(job.workers[0]) == [cards.address(0, 0), cards.address(0, 2)]
    work_until_it_uses(cards, job, [True, False, True])
    job.finish()


def test_an_open_job_keeps_to_one_card(cards, job):
    start(cards, job, BPSR_OPEN=1)
    assert hosts_of(job.workers[0]) == [cards.address(0)]
    job.check_it_works()


def test_a_slow_card_takes_no_more_than_its_part(cards, job):
    for host in range(2):
        cards.set_rate(host, "10mbit", card=1)
    start(cards, job, DMLC_INTERFACE="eth0,eth1")
    shares(cards, job)
    work_until_it_uses(cards, job, [True, False, False])
    assert cards.sent_bytes(0, card=1) > MIB // 8
    job.finish()


def test_a_card_that_leads_nowhere_is_left_out(cards, job):
    cards.cut(1, card=1)
    start(cards, job)
    work_until_it_uses(cards, job, [True, False, True])
    job.finish()


@pytest.mark.slow
def test_a_card_that_dies_fails_no_call_and_is_used_again_later(cards, job):
    start(cards, job, BPSR_PEER_TIMEOUT=6)
    work_until_it_uses(cards, job, [True] * 3)
    cards.cut(1, card=2)
    job.check(job.make.push_pull(2 * MIB))
    cards.mend(1, card=2)
    work_until_it_uses(cards, job, [True] * 3)
    job.finish()
    assert job.total("rank-*", "connections_resumed") >= 2


@pytest.mark.slow
def test_a_card_that_drops_only_large_packets_one_way_fails_no_call(cards, job):
    ip(cards, 0, "link set eth1 mtu 9000")
    ip(cards, 1, "link set eth1 mtu 9000")
    start(cards, job, BPSR_PEER_TIMEOUT=6)
    for root in (0, 1):
        job.check(job.make.broadcast(2 * MIB, root))
    job.finish()
