"""What crosses the network between machines, seen and changed by a relay on the way."""

import secrets

import numpy as np
import pytest
from harness import RDMA, wait_until
from hosts import Relay, on
from operations import MIB

DAEMONS = 2  # The host of the scheduler and the server. The workers are on 0 and 1.
SCHEDULER_PORT, SERVER_PORT, RELAY_PORT = 9000, 9001, 19001
GREETING_BYTES, FLAGS, HOST = 80, 6, slice(72, 80)
ENCRYPTS, STAYS_HERE = 2, 4
MARK = b"a tensor's bytes"
TAMPERED = "TLS's check(;|.*between the nodes)"

needs_sockets = pytest.mark.skipif(bool(RDMA), reason="a relay doesn't see a fabric's messages")


def start_scheduler(lab, job, **settings):
    job.settings |= {"DMLC_PS_ROOT_URI": lab.address(DAEMONS), "DMLC_NUM_WORKER": 2}
    job.settings |= {"DMLC_NUM_SERVER": 1, "BPSR_EMBED_SERVER": 0, "BPSR_CORES": 1}
    job.settings |= {"BPSR_TOKEN": secrets.token_hex(16)} | settings
    job.add_scheduler(on(lab, DAEMONS))


def relay_to_server(lab, edit=None):
    ends = (lab.address(DAEMONS), RELAY_PORT), (lab.address(DAEMONS), SERVER_PORT)
    return Relay(*ends, lab.namespace(DAEMONS), edit)


def start_the_rest(lab, job):
    published = f"{lab.address(DAEMONS)}:{RELAY_PORT}"
    job.add_server(on(lab, DAEMONS), DMLC_NODE_HOST=published, DMLC_PORT=SERVER_PORT)
    for host in range(2):
        job.add_worker(on(lab, host), DMLC_WORKER_ID=host)
    job.assemble()


def relay_on_loopback(lab, job, edit=None):
    """A worker on host 0 finds the scheduler at its own 127.0.0.1."""
    job.scheduler.wait_to_say("listening on")
    scheduler = lab.address(DAEMONS), SCHEDULER_PORT
    return Relay(("127.0.0.1", RELAY_PORT), scheduler, lab.namespace(0), edit)


def add_worker_behind(lab, job, relay):
    host, port = relay.address
    return job.add_worker(
        on(lab, 0), DMLC_WORKER_ID=0, DMLC_PS_ROOT_URI=host, DMLC_PS_ROOT_PORT=port
    )


def wait_for_join(relay):
    """The dialer's greeting and handshake are shorter than this."""
    wait_until(lambda: relay.streams and len(relay.streams[0][0]) > 600, "the worker's APPLY")


def broadcast_mark(job):
    values = np.frombuffer(MARK * 20_000, np.uint8)
    job.check(job.make.broadcast(len(values), 0, "uint8", values=[values, 0 * values]))


def passed(relay):
    return b"".join(stream for pair in relay.streams for stream in pair)


@needs_sockets
@pytest.mark.parametrize(
    ("settings", "is_readable"),
    [({}, False), ({"BPSR_TOKEN": None, "BPSR_OPEN": 1}, False), ({"BPSR_ENCRYPT": 0}, True)],
    ids=["default", "open", "no-cipher"],
)
def test_a_tensor_is_readable_only_without_the_cipher(lab, job, io, settings, is_readable):
    start_scheduler(lab, job, BPSR_IO=io, BPSR_CORES=3, **settings)
    with relay_to_server(lab) as relay:
        start_the_rest(lab, job)
        broadcast_mark(job)
        job.check(job.make.push_pull(MIB))
        job.check_it_works()
    assert len(passed(relay)) > 16 * MIB
    assert (MARK in passed(relay)) == is_readable


@needs_sockets
def test_loopback_is_not_encrypted(job):
    job.use_scheduler(machines=2, servers=1)
    job.settings |= {"BPSR_TOKEN": "secret", "BPSR_EMBED_SERVER": 0, "BPSR_SHM": 0}
    job.add_scheduler()
    job.scheduler.wait_to_say("listening on")
    with Relay(("127.0.0.1", 0), job.scheduler.listening()[0]) as relay:
        job.add_server()
        for machine in range(2):
            job.add_worker(DMLC_WORKER_ID=machine, DMLC_PS_ROOT_PORT=relay.address[1])
        job.assemble()
        job.check_it_works()
    assert job.settings["BPSR_JOB_ID"].encode() in passed(relay)


def test_a_control_link_is_encrypted_though_one_end_sees_loopback(lab, job):
    start_scheduler(lab, job, DMLC_NUM_SERVER=0, BPSR_EMBED_SERVER=None)
    with relay_on_loopback(lab, job) as relay:
        add_worker_behind(lab, job, relay)
        wait_for_join(relay)
    assert relay.streams[0][0][FLAGS] & STAYS_HERE
    assert job.settings["BPSR_JOB_ID"].encode() not in passed(relay)


# Each gives what is sent in place of a stretch, which lies well inside a tensor.
HARMS = {
    "flipped": lambda stretch, _: bytes([stretch[0] ^ 1]) + stretch[1:],
    "dropped": lambda *_: b"",
    "repeated": lambda stretch, _: stretch * 2,
    "replayed": lambda stretch, earlier: earlier[-len(stretch) :],
}


class WholeRecords:
    """A relay's edit, which harms one long record in one direction of the first connection."""

    def __init__(self, harm, direction):
        self.harm, self.direction = harm, direction
        self.held, self.earlier, self.seen = b"", b"", 0

    def __call__(self, connection, direction, offset, data):
        if (connection, direction) != (0, self.direction):
            return data
        greeting = max(0, GREETING_BYTES - offset)
        out, self.held = data[:greeting], self.held + data[greeting:]
        while len(self.held) >= (length := 5 + int.from_bytes(self.held[3:5], "big")):
            record, self.held = self.held[:length], self.held[length:]
            self.seen += length > 16000
            if self.seen == 8 and length > 16000:
                out += self.harm(record, self.earlier)
            else:
                out += record
            self.earlier = record if length > 16000 else self.earlier
        return out


def inside(harm):
    """The same harm to a few bytes in the middle of the record."""
    return lambda record, earlier: record[:900] + harm(record[900:999], earlier) + record[999:]


@needs_sockets
@pytest.mark.parametrize("part", ["record", "inside"])
@pytest.mark.parametrize("way", HARMS)
def test_changed_bytes_break_the_link_and_never_reach_a_tensor(lab, job, io, way, part):
    to_worker = (list(HARMS).index(way) + (part == "inside")) % 2
    harm = inside(HARMS[way]) if part == "inside" else HARMS[way]
    start_scheduler(lab, job, BPSR_IO=io, BPSR_EMBED_SERVER=None)
    with relay_to_server(lab, WholeRecords(harm, to_worker)):
        start_the_rest(lab, job)
        job.check(job.make.push_pull(MIB))
        job.scheduler.wait_to_say(f"goes on, although.*{TAMPERED}")
        assert [reply.status for reply in job.shut_down()] == ["OK"] * 2


@pytest.mark.parametrize("ours", [0, 1])
def test_nodes_that_disagree_are_refused_with_both_values(job, ours):
    job.use_scheduler(machines=2, servers=0)
    job.add_scheduler(BPSR_ENCRYPT=1 - ours)
    reply = job.add_worker(DMLC_WORKER_ID=0, BPSR_ENCRYPT=ours).joined()
    both = r"BPSR_ENCRYPT={}\D*this node\D*BPSR_ENCRYPT={}"
    reply.check_failed("CONFIG", both.format(1 - ours, ours))
    job.scheduler.wait_to_say(both.format(ours, 1 - ours))


def test_without_the_cipher_the_token_must_still_be_proved(lab, job):
    start_scheduler(lab, job, BPSR_ENCRYPT=0)
    reply = job.add_worker(on(lab, 0), DMLC_WORKER_ID=0, BPSR_TOKEN="a guess").joined()
    reply.check_failed("CONFIG", "token differs")


class TalkingDown:
    """A relay's edit, which tells each end what would make it drop the cipher."""

    def __init__(self, lie):
        self.lie, self.dialers_host = lie, None

    def __call__(self, _connection, direction, offset, data):
        if offset > 0:
            return data
        greeting = bytearray(data)
        if self.lie == "loopback":
            self.dialers_host = self.dialers_host or greeting[HOST]
            greeting[HOST] = self.dialers_host
            greeting[FLAGS] |= STAYS_HERE
        else:
            greeting[FLAGS] ^= ENCRYPTS
        return bytes(greeting)


@pytest.mark.parametrize("lie", ["loopback", "cipher"])
def test_a_relay_cannot_talk_a_node_down(lab, job, lie):
    """With the second lie, each end hears its own value from a peer that has the other."""
    start_scheduler(lab, job, BPSR_ENCRYPT=int(lie == "loopback"))
    job.settings["BPSR_ENCRYPT"] = 1
    with relay_on_loopback(lab, job, TalkingDown(lie)) as relay:
        add_worker_behind(lab, job, relay)
        job.scheduler.wait_to_say("different greetings")
    assert job.settings["BPSR_JOB_ID"].encode() not in passed(relay)
