"""Ranks that share a machine: what crosses the network, who does the work, and the fallbacks."""

import pytest
from harness import OWN_FLAGS, RDMA
from operations import MIB, tensor_bytes
from states import Weights

SIZE = 9 * MIB  # 36 partitions on three machines, which 6 or 18 lanes share evenly.
NO_ARENA = ["prlimit", f"--fsize={32 * MIB}"]


def by_rank(job, counter):
    return [job.total(f"rank-{rank}", counter) for rank in range(len(job.workers))]


def sum_once(job):
    job.check(job.make.push_pull(SIZE // 4, rule="avg"))
    job.finish()


@pytest.mark.parametrize("shared_memory", [1, 0])
def test_a_machine_pushes_once_and_its_ranks_share_the_work(job, engine, shared_memory):
    job.start([0, 1, 0, 0, 1, 2], servers=6, **engine, BPSR_SHM=shared_memory)
    sum_once(job)
    shares = [SIZE / 3, SIZE / 2, SIZE / 3, SIZE / 3, SIZE / 2, SIZE]
    assert by_rank(job, "pushed_bytes") == pytest.approx(shares, rel=0.02)
    assert by_rank(job, "pulled_bytes") == by_rank(job, "pushed_bytes")
    assert sum(by_rank(job, "pushed_bytes")) == 3 * SIZE
    assert [bool(n) for n in by_rank(job, "local_summed_bytes")] == [True] * 5 + [False]
    assert [n > SIZE for n in by_rank(job, "shared_bytes")] == [shared_memory] * 5 + [False]
    assert not any("warning" in node.said() for node in job.nodes)


def test_a_server_has_the_same_connections_however_many_ranks_a_machine_has(new_job):
    connections = []
    for ranks in (1, 4):
        job = new_job()
        job.start([0] * ranks + [1] * ranks, servers=2, BPSR_CORES=2)
        job.check(job.make.push_pull(MIB // 4), job.make.push_pull(7), job.make.barrier())
        for server in job.servers:
            connections.append(sum(not listens for *_, listens in server.tcp_sockets(OWN_FLAGS)))
        job.finish()
    # The scheduler's, and one from each machine to each core. Those of RDMA are the provider's.
    assert connections == [connections[0] if RDMA else 1 + 2 * 2] * 4


def test_a_relay_that_shuts_down_early_still_serves_its_machine(job, io):
    job.start([0, 0, 1], servers=2, BPSR_IO=io, BPSR_CORES=1)  # So each of the two has a lane.
    leaver, *others = job.workers
    weights = Weights(job.make, "w", MIB // 4)
    job.check(weights.share())
    leaver.shutdown()
    others[0].start([job.make.barrier()[1]])
    others[0].started()
    others[0].results()[0].check_failed("LEFT", "rank 0")
    for worker in others:
        worker.start([weights.update()])
        worker.started()
        worker.results()[0].check()
    assert leaver.process.poll() is None
    for reply in job.shut_down(others):
        reply.check()
    leaver.reply("shutdown").check()
    assert leaver.exit_status() == 0


def test_a_broadcast_reaches_each_machine_once(job):
    job.start([0, 0, 1, 1, 1], servers=2)
    job.check(job.make.broadcast(SIZE // 4, root=1))
    job.finish()
    assert by_rank(job, "pushed_bytes") == [0, SIZE, 0, 0, 0]
    pulled = by_rank(job, "pulled_bytes")
    assert (pulled[:2], sum(pulled[2:])) == ([0, 0], SIZE)


def test_on_one_machine_every_rank_and_core_sums_a_share(job, engine):
    job.start([0, 0, 0, 0], **engine)
    sum_once(job)
    assert job.total("rank-*", "pushed_bytes") == 0
    cores = job.cores("rank-*", "local_summed_bytes")
    assert sum(cores) == SIZE and all(cores)


def test_the_bits_are_the_same_with_every_type_size_and_way(job):
    job.start([0, 1, 0, 0, 1], BYTEPS_PARTITION_BYTES=300_000)
    kinds = {"float16": "avg", "bfloat16": "sum", "float64": "avg", "int16": "avg", "bool": "bxor"}
    counts = [512, 513, 2049, 4097, 8193, 262_145, MIB + 1]
    job.check(*(job.make.push_pull(n, kind, rule) for kind, rule in kinds.items() for n in counts))
    job.finish()


def test_a_tensor_beyond_the_cache_arrives_whole(job):
    job.start([0, 0])
    job.check(job.make.push_pull(32 * MIB + 12_345, "uint8"))
    job.finish()


def test_a_server_on_the_machine_is_reached_through_shared_memory(job, io):
    job.start([0, 0], servers=2, BPSR_IO=io)
    job.check(job.make.barrier())
    assert [len(worker.tcp_sockets()) for worker in job.workers] == [1, 1]  # The scheduler's.
    sum_once(job)
    assert job.total("server-*", "summed_bytes") == SIZE
    assert SIZE / 2 < job.total("server-*", "shared_bytes") <= SIZE  # One answer for the machine.


@pytest.mark.parametrize("lacking", [{0}, {0, 1, 2, 3}], ids=["one", "all"])
def test_without_shared_memory_sockets_serve_and_it_is_said_once(job, io, lacking):
    machines = [0, 0, 1, 1]
    job.settings |= {"BPSR_IO": io, "BPSR_CORES": 2, "WORLD_SIZE": 4}
    job.use_scheduler(machines=2, servers=0)
    job.add_scheduler()
    for rank, machine in enumerate(machines):
        job.add_worker(NO_ARENA if rank in lacking else (), RANK=rank, DMLC_WORKER_ID=machine)
    job.assemble(machines)
    sum_once(job)
    warnings = [worker.said().count("shared memory is unavailable") for worker in job.workers]
    assert warnings == [rank in lacking for rank in range(4)]
    assert [n == 0 for n in by_rank(job, "shared_bytes")] == [rank in lacking for rank in range(4)]
    assert job.total("rank-*", "pushed_bytes") == 2 * SIZE


@pytest.mark.parametrize("victim", [0, 1, 3])
def test_a_rank_killed_in_the_local_stage_is_named(job, io, victim):
    job.start([0, 0, 1, 1], BPSR_IO=io)
    operations = [job.make.push_pull(MIB) for _ in range(3)]
    survivors = [rank for rank in range(4) if rank != victim]
    job.workers[victim].start([operations[0][victim]])
    for rank in survivors:
        job.workers[rank].start([calls[rank] for calls in operations])
        job.workers[rank].started()
    job.workers[victim].kill()
    for rank in survivors:
        job.workers[rank].results()[-1].check_failed("PEER", rf"rank {victim} \(")


def launch(lab, job, hosts, machines, server_hosts):
    job.settings |= {"DMLC_PS_ROOT_URI": lab.address(0), "DMLC_NUM_SERVER": len(server_hosts)}
    job.settings |= {"DMLC_NUM_WORKER": len(set(machines)), "WORLD_SIZE": len(hosts)}
    job.add_scheduler(lab.command(0, []))
    for host in server_hosts:
        job.add_server(lab.command(host, []))
    for rank, (host, machine) in enumerate(zip(hosts, machines, strict=True)):
        job.add_worker(lab.command(host, []), RANK=rank, DMLC_WORKER_ID=machine)
    job.assemble(machines)


def test_a_server_on_a_worker_machine_takes_only_that_machines_share(lab, job):
    launch(lab, job, hosts=[0, 1, 2], machines=[0, 1, 2], server_hosts=[1, 1])
    operations = [job.make.push_pull(SIZE // 4)]
    job.check(*operations)
    job.finish()
    third = tensor_bytes(operations) / 3
    assert by_rank(job, "summed_bytes") == pytest.approx([third, 0, third], rel=0.01)
    assert job.total("server-0", "summed_bytes") == pytest.approx(third / 2, rel=0.01)
    assert job.total("server-0", "shared_bytes") > 0


def test_one_machine_in_two_namespaces_uses_the_network_and_says_so(lab, job):
    launch(lab, job, hosts=[0, 1, 2], machines=[0, 0, 1], server_hosts=[])
    sum_once(job)
    assert job.workers[0].said().count("can't share memory with") == 1
    assert by_rank(job, "pushed_bytes") == [SIZE] * 3
