"""Who sums what, by the nodes' counters."""

import pytest
from operations import KIB, MIB, tensor_bytes


def shares(machines, servers):
    """The fractions of each worker machine and of each server that keep all links equally busy."""
    if servers >= machines:
        return 0, 1 / servers
    whole = machines**2 + servers * machines - 2 * servers
    return (machines - servers) / whole, 2 * (machines - 1) / whole


def partition_bytes(job, total):
    """Of a job's one tensor. Each call has a partition more, which is empty."""
    return total / (job.total("rank-0", "partitions") - 1)


def check_shares(job, total, **tolerance):
    """Each core too, since a node's cores share its part equally."""
    machines, servers = len(job.workers), len(job.servers)
    assert job.total("*", "summed_bytes") == total
    counts = (machines, servers)
    for role, count, share in zip(("rank", "server"), counts, shares(*counts), strict=True):
        for number in range(count):
            cores = job.cores(f"{role}-{number}", "summed_bytes")
            expected = [total * share / len(cores)] * len(cores)
            assert cores == pytest.approx(expected, **tolerance), f"{role} {number}"


@pytest.mark.parametrize("servers", [0, 2, 3, 4])
def test_every_server_and_every_core_takes_its_share_of_one_tensor(job, engine, servers):
    job.start(3, servers, **engine)
    assert set(job.facts("servers")) == {servers}
    assert set(job.facts("embedded_servers")) == {3 if servers < 3 else 0}
    job.check(job.make.push_pull(4 * MIB))
    job.finish()
    assert partition_bytes(job, 16 * MIB) <= 256 * KIB
    check_shares(job, 16 * MIB, abs=partition_bytes(job, 16 * MIB))
    if servers in (0, 3):
        summed = [
            job.total(f"{'server' if servers else 'rank'}-{i}", "summed_bytes") for i in range(3)
        ]
        assert summed == pytest.approx([16 * MIB / 3] * 3, rel=0.001)
    for rank in ("rank-0", "rank-1", "rank-2"):
        assert job.total(rank, "pushed_bytes") == job.total(rank, "pulled_bytes") == 16 * MIB
        assert len(job.cores(rank, "partitions")) == engine["BPSR_CORES"]
        assert all(job.cores(rank, "partitions"))
        crossed = job.cores(rank, "partitions_from_other_cores")
        assert all(crossed) if engine["BPSR_CORES"] > 1 else not any(crossed)


def test_a_machine_has_one_share_however_many_ranks_it_has(job):
    job.start([0, 0, 0, 1])
    job.check(job.make.push_pull(MIB))
    job.finish()
    summed = [job.total(f"rank-{rank}", "summed_bytes") for rank in range(4)]
    assert [sum(summed[:3]), summed[3]] == pytest.approx([2 * MIB] * 2, rel=0.02)


def test_small_tensors_stay_whole_and_spread_by_the_same_weights(job):
    job.start(3, servers=1, BPSR_CORES=1)
    job.check(job.make.push_pull(64 * KIB, "uint8"), steps=2000)
    job.finish()
    assert job.total("rank-0", "partitions") == 2000
    check_shares(job, 2000 * 64 * KIB, rel=0.2)


@pytest.mark.parametrize(("root", "servers"), [(0, 0), (2, 0), (1, 1)])
def test_the_root_of_a_broadcast_takes_no_share(job, engine, root, servers):
    job.start(3, servers, **engine)
    job.check(job.make.broadcast(8 * MIB, root, "uint8"))
    job.finish()
    machine, server = shares(3, servers)
    partition = partition_bytes(job, 8 * MIB)
    for rank in range(3):
        node, receives = f"rank-{rank}", rank != root
        expected = 8 * MIB * machine / (1 - machine) * receives
        assert job.total(node, "summed_bytes") == pytest.approx(expected, abs=partition * receives)
        assert job.total(node, "pushed_bytes") == (0 if receives else 8 * MIB)
        assert job.total(node, "pulled_bytes") == (8 * MIB if receives else 0)
    if servers:
        expected = 8 * MIB * server / (1 - machine)
        assert job.total("server-0", "summed_bytes") == pytest.approx(expected, abs=partition)


def bert_base():
    """The number of parameters in each of its tensors."""
    hidden, wide = 768, 3072
    sizes = {"words": 30522 * hidden, "positions": 512 * hidden, "segments": 2 * hidden}
    weights = {"embeddings.norm": (1, hidden), "pooler": (hidden, hidden)}
    for layer in range(12):
        parts = dict.fromkeys(("query", "key", "value", "attended"), (hidden, hidden))
        parts |= {"up": (hidden, wide), "down": (wide, hidden)}
        parts |= {"attended.norm": (1, hidden), "down.norm": (1, hidden)}
        weights |= {f"layer.{layer}.{name}": shape for name, shape in parts.items()}
    for name, (inputs, outputs) in weights.items():
        sizes |= {f"{name}.weight": inputs * outputs, f"{name}.bias": outputs}
    assert (len(sizes), sum(sizes.values())) == (199, 109_482_240)
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize(("machines", "servers"), [(3, 2), (2, 3), (2, 8), (2, 11)])
def test_berts_gradients_load_every_link_within_two_percent(job, machines, servers):
    """One byte a parameter is harder to spread than four, and quicker."""
    job.start(machines, servers, BPSR_CORES=1)
    operations = [
        job.make.push_pull(count, "uint8", name=name, in_place=True)
        for name, count in bert_base().items()
    ]
    job.check(*operations)
    job.finish()
    # A link carries what its node sums once for each machine, and a worker's carries the tensors.
    total = tensor_bytes(operations)
    check_shares(job, total, abs=0.02 * total / machines)
