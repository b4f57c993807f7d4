"""Reading, restoring and freeing compression's state, bit for bit against compressors.py."""

import copy
import struct

import numpy as np
import pytest
from gradients import Gradient, hash_of
from operations import Call, by_rank

METHODS = ["bf16,ef=1", "onebit", "topk:0.02", "randomk:0.1", "randomk:0.1,ef=0", "dithering:4"]


def gradients(job):
    tensors = [
        Gradient(job, text, text, 30_001 + 9000 * i, momentum=0.9 * (i % 2))
        for i, text in enumerate(METHODS)
    ]
    tensors.append(Gradient(job, "spans", "onebit", 700_001, "bfloat16", "sum"))
    tensors.append(Gradient(job, "small", "onebit", 3001, momentum=0.5))
    return tensors


def name_of(tensor):
    return tensor.options["name"]


def step(job, tensors, rate=0.1, scale=1):
    job.check(*(tensor.step(rate, scale) for tensor in tensors))


def save(job, tensors):
    return [[worker.get_state(name_of(tensor)) for tensor in tensors] for worker in job.workers]


def restore(job, tensors, saved):
    for worker, own in zip(job.workers, saved, strict=True):
        for tensor, state in zip(tensors, own, strict=True):
            worker.set_state(name_of(tensor), state).check()


@pytest.mark.parametrize("machines", [[0, 1, 2], [0, 0, 0, 1]], ids=str)
def test_a_new_job_goes_on_with_the_same_bits_under_other_names_and_servers(new_job, machines):
    first = new_job()
    first.start(machines, servers=1, BPSR_CORES=2)
    tensors = gradients(first)
    step(first, tensors, 0.1, 4)
    step(first, tensors, 0.3, 8)
    saved = save(first, tensors)
    first.finish()
    second = new_job()
    second.start(machines, servers=0, BYTEPS_PARTITION_BYTES="64K", BPSR_IO="libevent")
    for tensor in tensors:
        tensor.options["name"] += ", resumed"
    restore(second, tensors, saved)
    assert save(second, tensors) == saved
    step(second, tensors, 0.05, 2)
    step(second, tensors, 0.04, 2)
    second.finish()


def test_restoring_replaces_all_that_later_steps_left(job):
    job.start([0, 0, 1], servers=1)
    tensors = gradients(job)
    step(job, tensors)
    saved, then = save(job, tensors), copy.deepcopy(tensors)
    job.check(*(t.step(0.7, 64, [own * 100 for own in t.values()]) for t in tensors))
    restore(job, then, saved)
    step(job, then)
    job.finish()


def test_one_rank_reads_while_the_others_have_gone_on_or_have_left(job):
    job.start(3)
    tensor = Gradient(job, "w", "onebit", 100_001, momentum=0.9)
    job.check(tensor.step())
    before, calls = job.workers[0].get_state("w"), tensor.step()
    for worker, call in zip(job.workers[1:], calls[1:], strict=True):
        worker.start([call])
        worker.started()
    assert job.workers[0].get_state("w") == before
    job.workers[0].start(calls[:1])
    job.workers[0].started()
    job.check_results()
    after = job.workers[0].get_state("w")
    for worker in job.workers[1:]:
        worker.shutdown()
    assert job.workers[0].get_state("w") == after != before
    job.workers[0].shutdown()
    for worker in job.workers:
        worker.reply("shutdown").check()


@pytest.mark.parametrize("machines", [[0], [0, 0, 1, 2, 2]], ids=str)
def test_every_machine_of_another_size_takes_rank_0s_momentum_and_draws(new_job, machines):
    first = new_job()
    first.start([0, 0, 1])
    old = Gradient(first, "w", "randomk:0.1", 600_001, momentum=0.9)
    first.check(old.step(), old.step())
    saved = first.workers[0].get_state("w")
    first.finish()
    second = new_job()
    second.start(machines)
    new = Gradient(second, "w", "randomk:0.1", 600_001, momentum=0.9)
    new.calls, new.machines[0].residual = old.calls, old.machines[0].residual
    for stream in new.machines.values():
        stream.velocity = old.machines[0].velocity
    restore(second, [new], [[saved]] * len(machines))
    second.check(new.step(), new.step())
    second.finish()


def test_ranks_follow_the_draws_of_the_only_one_that_has_restored(new_job):
    """Otherwise each would send other elements, to be summed as if they were the same."""
    first = new_job()
    first.start([0, 0, 1])
    old = Gradient(first, "old", "randomk:0.1,ef=0", 600_001)
    first.check(old.step(), old.step())
    saved = first.workers[1].get_state("old")
    first.finish()
    second = new_job()
    second.start([0, 0, 1])
    old.options["name"] = "new"
    second.workers[1].set_state("new", saved).check()
    second.check(old.step(), old.step())
    second.finish()


def test_momentum_that_begins_or_ends_later_moves_no_residual(job):
    job.start([0, 0, 1])
    tensors = [Gradient(job, str(first), "onebit", 600_001, momentum=first) for first in (0, 0.5)]
    step(job, tensors)
    for tensor in tensors:
        tensor.options["momentum"] = 0.5 - tensor.options["momentum"]
    step(job, tensors)
    job.finish()


def test_the_saved_bytes_are_as_the_manual_says(job):
    job.start(1, servers=1)
    tensor = Gradient(job, "w", "topk:0.02", 20_000, momentum=0.5)
    job.check(tensor.step(0.25, 8), tensor.step(0.5, 4))
    header = struct.pack("<4sIiBBBxQ", b"bpsr", 1, 0, 3, 1, 1, 20_000)
    header += struct.pack("<BBHIII", 6, 1, 1024, 8500, 170, 0)
    header += struct.pack("<ffQQQQ", 0.5, 4, hash_of("w"), 2, 0, 3)
    own, padded = tensor.machines[0], np.zeros(3 * 8500, np.float32)
    padded[:20_000] = tensor.server.residual
    records = [struct.pack("<ff", 0.5, 4) + each.tobytes() for each in padded.reshape(3, -1)]
    expected = b"".join([header, own.residual.tobytes(), own.velocity.tobytes(), *records])
    assert job.workers[0].get_state("w") == expected
    job.finish()


def test_freeing_starts_afresh_and_gives_back_the_ranks_and_the_servers_memory(job):
    limits = {"BPSR_FEEDBACK_MEMORY": "3M", "BPSR_SERVER_MEMORY": "8M", "BPSR_CORES": 1}
    job.start(2, servers=1, BPSR_EMBED_SERVER=0, **limits)
    assert job.workers[0].get_state("never used") == b""
    job.workers[0].free_state("never used").check()
    operation = Gradient(job, "w", "onebit", 500_000).step()
    for number in [0, *range(8)]:
        job.check([call.but(name=f"w{number}") for call in operation])
        job.workers[0].free_state(f"w{number}").check()
        job.workers[1].set_state(f"w{number}", b"").check()
        assert job.workers[1].get_state(f"w{number}") == b""
    job.finish()


def test_a_name_that_changes_its_size_leaves_no_residuals_behind(job):
    job.start(2, servers=1, BPSR_EMBED_SERVER=0, BPSR_SERVER_MEMORY="8M", BPSR_CORES=1)
    for number in range(6):
        for count in (500_000, 20_000):
            job.check(Gradient(job, f"w{number}", "onebit", count).step())
    job.finish()


def test_a_rank_that_gives_no_rate_or_scale_follows_the_others(job):
    job.start(3, servers=1)
    tensor = Gradient(job, "w", "onebit", 50_001, momentum=0.9)
    for follower, (rate, scale) in enumerate([(0.1, 4), (0.3, 16), (0.2, 2)]):
        calls = tensor.step(rate, scale)
        calls[follower] = calls[follower].but(learning_rate=0, loss_scale=0)
        job.check(calls)
    calls = tensor.step(0.5)
    calls = [calls[0].but(learning_rate=0), calls[1], calls[2].but(learning_rate=0.25)]
    for (reply,) in job.run(by_rank([calls])):
        reply.check_failed("MISMATCH", r"rate 0\.5\b", r"rate 0\.25\b")
    job.finish()


def test_a_state_that_is_saved_after_a_join_has_the_draws_that_follow_it(job):
    job.start(2)
    tensor = Gradient(job, "w", "randomk:0.1", 50_001)
    job.check(tensor.step(), tensor.step(), [Call("join", {})] * 2)
    saved, tensor.calls = save(job, [tensor]), 0
    then = copy.deepcopy(tensor)
    job.check(tensor.step())
    restore(job, [then], saved)
    job.check(then.step())
    job.finish()


def test_bad_states_are_refused_and_change_nothing(job):
    job.start(2)
    tensor = Gradient(job, "w", "onebit", 50_001)
    job.check(tensor.step())
    worker = job.workers[0]
    saved = worker.get_state("w")
    for state, complaint in [
        (saved[:-1], rf"{len(saved) - 1} bytes\D*saved\D*{len(saved)}"),
        (saved[:40], "not a state"),
        (b"PK" + saved[2:], "not a state"),
        (saved[:4] + b"\x09" + saved[5:], "format 9.*later"),
        (saved[:24] + b"\xff" + saved[25:], "damaged"),
        (saved[:71] + b"\xff" + saved[72:], "damaged"),
    ]:
        worker.set_state("w", state).check_failed("ARGUMENT", complaint)
    worker.set_state("", saved).check_failed("ARGUMENT", "kept by name")
    job.check(tensor.step())
    job.finish()
