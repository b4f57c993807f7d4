"""Every collective, against Gloo where it has the call and else against arithmetic."""

import datetime
import functools
import gc
import itertools
import math
import weakref

import bpsr
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from bpsr.torch._backend._group import communicator_of
from harness import against_gloo, moved_bytes, needs_the_dispatcher, run_together, until
from torch.distributed import ReduceOp
from torch.testing import assert_close

SIZE = 3
RANKS = range(SIZE)
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def data(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that every order of summing gives the same."""
    generator = torch.Generator().manual_seed(rank)
    values = torch.randint(0, 2 if dtype == torch.bool else 5, shape, generator=generator)
    return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def own(*shape, dtype=torch.float32):
    return data(dist.get_rank(), *shape, dtype=dtype)


def total(*shape, dtype=torch.float32):
    return sum(data(rank, *shape, dtype=dtype) for rank in RANKS)


def like_gloo(run):
    return functools.wraps(run)(lambda ours, gloo: against_gloo(ours, gloo, run, 1))


def reduced(tensor, group, op=ReduceOp.SUM):
    dist.all_reduce(tensor, op, group)
    return tensor


def premul_sum(factor):
    return dist._make_nccl_premul_sum(factor)


@like_gloo
def check_all_reduce_of_every_type_and_op(group):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.int8, torch.uint8, torch.int32, torch.int64]
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    cases = [
        *itertools.product(floats + integers, arithmetic),
        *itertools.product(integers, [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]),
        *itertools.product([torch.complex64, torch.complex128], [ReduceOp.SUM]),
    ]
    return [reduced(own(37, dtype=dtype), group, op) for dtype, op in cases]


def check_a_large_all_reduce(ours, gloo):
    against_gloo(ours, gloo, lambda group: reduced(torch.randn(1_000_003), group), 4_000_012)


def check_bools(ours, _):
    every = torch.stack([data(rank, 40, dtype=torch.bool) for rank in RANKS])
    for op in (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR):
        assert_close(reduced(own(40, dtype=torch.bool), ours, op), every.any(0))
    for op in (ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND):
        assert_close(reduced(own(40, dtype=torch.bool), ours, op), every.all(0))


def check_average_and_premul_sum(ours, _):
    assert_close(reduced(own(9), ours, ReduceOp.AVG), total(9) / SIZE)
    for op, factor in ((premul_sum(0.5), 0.5), (premul_sum(torch.tensor([2.0])), 2)):
        assert_close(reduced(own(9), ours, op), total(9) * factor)
        tensor, block = own(9), torch.empty(3)
        reduce_scatter_single(block, tensor, op, ours)
        assert_close(block, total(9).chunk(SIZE)[ours.rank()] * factor)
        dist.reduce(tensor, 1, op, ours)
        assert_close(tensor, total(9) * factor if ours.rank() == 1 else own(9))


def check_averages_stay_in_range_on_the_way(ours, _):
    def sparse(values, dtype):
        indices, values = [[1] * len(values)], torch.tensor(values, dtype=dtype)
        return torch.sparse_coo_tensor(indices, values, (3,), check_invariants=True)

    rank = ours.rank()
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        info = torch.finfo(dtype)
        large, least = 2.0 ** (math.frexp(info.max)[1] - 1), info.smallest_normal * info.eps
        for value in (large, least):
            # The same mean, from an entry on each rank and from duplicates on one.
            for values in ([value], [value] * SIZE * (rank == 1)):
                mean = reduced(sparse(values, dtype), ours, ReduceOp.AVG)
                assert mean.dtype == dtype and mean.to_dense().tolist() == [0, value, 0]
    mean = reduced(sparse([-100, -rank], torch.int8), ours, ReduceOp.AVG)
    assert mean.to_dense().tolist() == [0, -101, 0]
    for values, factor, expected in (([4e4, -4e4, 1], 2, 2), ([2**-24] * SIZE, 1 / 3, 2**-24)):
        op, dense = premul_sum(float(factor)), torch.full((SIZE,), values[rank], dtype=torch.half)
        blocks = [torch.empty(1, dtype=torch.half) for _ in range(2)]
        reduce_scatter_single(blocks[0], dense, op, ours)
        dist.reduce_scatter(blocks[1], list(dense.split(1)), op, ours)
        summed = reduced(sparse([values[rank]], torch.half), ours, op).values()
        assert torch.cat([*blocks, summed, reduced(dense, ours, op)]).tolist() == [expected] * 6


def check_calls_that_share_memory_run_in_order(ours, gloo):
    def program(group, halve):
        m, sparse = own(6, 6), own(6).to_sparse()
        options = {"group": group, "async_op": True}
        yield dist.all_reduce(m[0], **options)
        yield dist.all_reduce(m[:, 1], **options) if group is ours else by_copy(m[:, 1])
        yield halve(m[2], options)
        yield dist.all_gather(list(m[3].split(2)), m[2, :2], **options)
        yield dist.all_reduce(sparse, **options)
        yield dist.reduce_scatter(m[4, :2], list(m[3].split(2)), **options)
        yield dist.all_reduce(sparse, **options)
        yield dist.all_to_all_single(m[5], m[4], **options)
        yield dist.broadcast(m[2:], group_src=1, **options)
        yield dist.all_reduce(m, **options)
        results[group] = m, sparse

    def by_copy(view):
        view.copy_(reduced(view.contiguous(), gloo))
        return dist.barrier(gloo, async_op=True)

    results = {}
    for work in program(gloo, lambda row, options: dist.all_reduce(row.div_(2), **options)):
        work.wait()
    # Rank 0 makes all its calls while none can finish.
    if ours.rank():
        dist.barrier(gloo)
    works = list(program(ours, lambda row, kw: dist.all_reduce(row, premul_sum(0.5), **kw)))
    if not ours.rank():
        dist.barrier(gloo)
    for work in works:
        work.wait()
    for actual, expected in zip(results[ours], results[gloo], strict=True):
        assert_close(actual.to_dense(), expected.to_dense(), rtol=0, atol=0)


def check_outputs_that_overlap_are_refused(ours, _):
    odd = ours.rank() == 1
    for output in (torch.zeros(1).expand(3, 2), torch.zeros(4).unfold(0, 2, 1)):
        for call in (
            lambda t: reduced(t, ours),
            lambda t: dist.broadcast(t, group=ours, group_src=0),
            lambda t: all_gather_single(t, own(2), ours),
            lambda t: dist.all_gather([t, own(3, 2), own(3, 2)], own(3, 2), ours),
            lambda t: reduce_scatter_single(t, own(9, 2), group=ours),
        ):
            with pytest.raises(bpsr.Error, match="share their memory" if odd else "refused"):
                call(output if odd else own(3, 2))
    first, second = torch.zeros(2, SIZE)
    with (
        pytest.raises(bpsr.Error, match="coalesced" if odd else "refused"),
        dist._coalescing_manager(ours),
    ):
        all_gather_single(first, own(1), ours)
        all_gather_single(second, first[:1] if odd else own(1), ours)
    assert_close(reduced(own(4), ours), total(4))


def check_a_wider_factor_does_not_widen_a_scalar(ours, _):
    pair = torch.ones(2)
    reduced(pair[0], ours, premul_sum(torch.tensor([2.0], dtype=torch.float64)))
    assert pair.tolist() == [2 * SIZE, 1]


def check_any_layout(ours, _):
    assert_close(reduced(own(4, 5).t(), ours), total(4, 5).t())
    assert_close(reduced(own(), ours), total())
    assert reduced(own(0, 3), ours).shape == (0, 3)
    whole, expected = own(4, 6), own(4, 6)
    reduced(whole[:, ::2], ours)
    expected[:, ::2] = total(4, 6)[:, ::2]
    assert_close(whole, expected)
    tensor = own(4, 5).t() if ours.rank() else own(4, 5).t().contiguous()
    dist.broadcast(tensor, 0, ours)
    assert_close(tensor, data(0, 4, 5).t())
    assert_close(reduced(torch.nn.Parameter(own(6)), ours).detach(), total(6))
    with torch.inference_mode():
        assert_close(reduced(own(8)[::2], ours), total(8)[::2])


@like_gloo
def check_broadcast_and_reduce(group):
    tensors = [own(7, dtype=dtype) for dtype in (torch.float32, torch.complex64, torch.bool)]
    for root, tensor in enumerate(tensors):
        dist.broadcast(tensor, root, group)
    summed = own(7)
    dist.reduce(summed, 2, group=group)
    return tensors + [summed] * (group.rank() == 2)


@like_gloo
def check_all_gather(group):
    blocks = [torch.empty(2, 3) for _ in RANKS]
    dist.all_gather(blocks, own(2, 3), group)
    whole = torch.empty(SIZE * 2, 3, dtype=torch.complex64)
    all_gather_single(whole, own(2, 3, dtype=torch.complex64), group)
    in_place = own(SIZE * 4)
    all_gather_single(in_place, in_place.chunk(SIZE)[group.rank()], group)
    return blocks, whole, in_place


@like_gloo
def check_reduce_scatter(group):
    from_list, from_one = torch.empty(4), torch.empty(2, 5)
    dist.reduce_scatter(from_list, list(own(SIZE, 4)), ReduceOp.MAX, group)
    reduce_scatter_single(from_one, own(SIZE * 2, 5), group=group)
    return from_list, from_one


@like_gloo
def check_gather_and_scatter(group):
    is_root = group.rank() == 1
    gathered = [torch.empty(5) for _ in RANKS] if is_root else []
    dist.gather(own(5), gathered, 1, group)
    block = torch.empty(5)
    dist.scatter(block, list(own(SIZE, 5)) if is_root else None, 1, group)
    return gathered, block


def check_gather_into_one_tensor(ours, _):
    whole, options = torch.zeros(SIZE, 2), dist.GatherOptions()
    options.rootRank = 2
    ours.gather_single(whole, own(2), options).wait()
    assert_close(whole, torch.stack([data(peer, 2) for peer in RANKS]) * (ours.rank() == 2))


@like_gloo
def check_all_to_all_single(group):
    even, rank = torch.empty(SIZE * 2, 3), group.rank()
    dist.all_to_all_single(even, own(SIZE * 2, 3), group=group)
    sent, received = [rank + 2 * peer for peer in RANKS], [peer + 2 * rank for peer in RANKS]
    uneven = torch.empty(sum(received), 2)
    dist.all_to_all_single(uneven, own(sum(sent), 2), received, sent, group)
    return even, uneven


def check_all_to_all_in_place(ours, _):
    tensor = own(SIZE, 2)
    dist.all_to_all_single(tensor, tensor, group=ours)
    assert_close(tensor, torch.stack([data(peer, SIZE, 2)[ours.rank()] for peer in RANKS]))


def check_uneven_lists(ours, _):
    rank = ours.rank()
    expected = [data(peer, peer, 2) for peer in RANKS]
    blocks = [torch.empty(peer, 2) for peer in RANKS]
    dist.all_gather(blocks, expected[rank], ours)
    assert_close(blocks, expected)
    blocks = [torch.empty(peer, 2) for peer in RANKS]
    dist.gather(expected[rank], blocks if rank == 0 else None, 0, ours)
    assert_close(blocks, expected if rank == 0 else blocks, equal_nan=True)
    block = torch.empty(rank, 2)
    dist.scatter(block, expected if rank == 2 else None, 2, ours)
    assert_close(block, expected[rank])
    dist.reduce_scatter(block, [own(peer, 2) for peer in RANKS], group=ours)
    assert_close(block, total(rank, 2))
    blocks = [torch.empty(peer + 2 * rank) for peer in RANKS]
    dist.all_to_all(blocks, [own(rank + 2 * peer) for peer in RANKS], ours)
    assert_close(blocks, [data(peer, peer + 2 * rank) for peer in RANKS])


@like_gloo
def check_coalesced_calls(group):
    summed = [own(3), own(2, 2)]
    dist.all_reduce_coalesced(summed, group=group)
    lists = [[torch.empty(3), torch.empty(2, 2)] for _ in RANKS]
    dist.all_gather_coalesced(lists, [own(3), own(2, 2)], group)
    wholes = [torch.empty(SIZE * 2), torch.empty(SIZE * 5)]
    with dist._coalescing_manager(group):
        for whole in wholes:
            all_gather_single(whole, own(len(whole) // SIZE), group)
    blocks = [torch.empty(2), torch.empty(5)]
    with dist._coalescing_manager(group):
        for block in blocks:
            reduce_scatter_single(block, own(len(block) * SIZE), group=group)
    return summed, lists, wholes, blocks


def check_coalescing_of_several_types_on_a_device(ours, _):
    tensors = [own(3), own(4, dtype=torch.int64), own(5)]
    before = ours.job.info().operations
    with dist._coalescing_manager(ours, torch.device("cpu"), async_ops=True) as batch:
        for tensor in tensors:
            dist.all_reduce(tensor, group=ours)
    batch.wait()
    assert_close(tensors, [total(3), total(4, dtype=torch.int64), total(5)])
    assert ours.job.info().operations == before + 2


def check_blocking_calls_in_a_batch_wait_only_at_its_end(ours, _):
    rank, received, told = ours.rank(), torch.empty(3), own(2)
    with dist._coalescing_manager(ours, torch.device("cpu")):
        dist.recv(received, (rank - 1) % SIZE, ours)
        dist.broadcast(told, 1, ours)
        dist.send(own(3), (rank + 1) % SIZE, ours)
    assert_close([received, told], [data((rank - 1) % SIZE, 3), data(1, 2)])


def check_calls_wait_again_after_a_batch_that_raised(ours, gloo):
    with pytest.raises(bpsr.Error), dist._coalescing_manager(ours, torch.device("cpu")):
        dist.all_reduce(own(3), ReduceOp.BAND, ours)
    if ours.rank() == 0:
        with pytest.raises(bpsr.Error, match="wait timed out"):
            work = dist.barrier(ours, async_op=True)
            work.wait(datetime.timedelta(milliseconds=1))
    dist.barrier(gloo)
    work.wait() if ours.rank() == 0 else dist.barrier(ours)


@like_gloo
def check_a_tensor_that_is_twice_in_a_coalesced_sum(group):
    """As tied weights' gradients are."""
    tied, other = own(4), own(3)
    dist.all_reduce_coalesced([tied, other, tied, tied[1:]], group=group)
    return tied, other


@like_gloo
def check_the_groups_own_methods_and_old_names(group):
    summed, largest, copied = own(4), own(4), own(4)
    group.allreduce(summed).wait()
    group.allreduce([largest], ReduceOp.MAX).wait()
    group.broadcast(copied, 1).wait()
    whole, block, exchanged = torch.empty(SIZE * 2), torch.empty(2), torch.empty(SIZE)
    group._allgather_base(whole, own(2)).wait()
    group._reduce_scatter_base(block, own(SIZE * 2)).wait()
    group.alltoall_base(exchanged, own(SIZE), [], []).wait()
    group.barrier().wait()
    return summed, largest, copied, whole, block, exchanged


@like_gloo
def check_functional_collectives(group):
    results = [
        functional.all_reduce(own(4), "sum", group),
        functional.broadcast(own(4), 1, group),
        functional.all_gather_tensor(own(2, 3), 0, group),
        functional.reduce_scatter_tensor(own(SIZE * 2), "sum", 0, group),
        functional.all_to_all_single(own(SIZE), None, None, group),
        *functional.all_reduce_coalesced([own(2), own(3)], "max", group),
    ]
    return [result + 0 for result in results]


def check_a_functional_result_as_input(ours, _):
    assert_close(reduced(functional.all_reduce(own(4), "sum", ours), ours) + 0, total(4) * SIZE)


@like_gloo
def check_send_and_receive(group):
    rank = group.rank()
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    first, second, third = torch.empty(3), torch.empty(4), torch.empty(5)
    sends = [dist.isend(own(3), after, group, tag=1), dist.isend(own(4), after, group, tag=2)]
    sources = [dist.recv(second, before, group, tag=2), dist.recv(first, before, group, tag=1)]
    batch = [
        dist.P2POp(dist.isend, own(5), before, group),
        dist.P2POp(dist.irecv, third, after, group),
    ]
    for work in sends + dist.batch_isend_irecv(batch):
        work.wait()
    return first, second, third, sources


@like_gloo
def check_receiving_from_any_source(group):
    if group.rank() != 1:
        dist.send(own(3), 1, group)
        return {}
    return {dist.recv(tensor, group=group): tensor for tensor in torch.empty(SIZE - 1, 3)}


def check_messages_to_oneself(ours, _):
    rank, received, batch = ours.rank(), torch.empty(2, SIZE), []
    for peer in RANKS:
        batch.append(dist.P2POp(dist.irecv, received[:, peer], peer, ours))
        batch.append(dist.P2POp(dist.isend, own(SIZE, 2)[peer], peer, ours))
    works = dist.batch_isend_irecv(batch)
    assert len(works) == len(batch) and all(work.wait() for work in works)
    assert_close(received.t(), torch.stack([data(peer, SIZE, 2)[rank] for peer in RANKS]))

    # By tag, then in order, and after the sum that writes what is sent.
    sent, received = own(3, 4), torch.empty(3, 4)
    works = [dist.all_reduce(sent, group=ours, async_op=True)]
    works += [dist.isend(sent[row], rank, ours, tag) for row, tag in enumerate((5, 6, 5))]
    works += [dist.irecv(received[row], rank, ours, tag) for row, tag in ((1, 6), (0, 5), (2, 5))]
    assert all(work.wait() for work in works)
    assert_close(received, total(3, 4))

    for work in (dist.isend(own(2), rank, ours), dist.irecv(own(3), rank, ours)):
        with pytest.raises(bpsr.Error, match="sends itself 2"):
            work.wait()
    communicator_of(ours).set_timeout(datetime.timedelta(milliseconds=10))
    with pytest.raises(bpsr.Error, match="no matching call"):
        dist.irecv(own(1), rank, ours).wait()


def check_tensors_are_freed_without_the_collector(ours, gloo):
    gc.disable()
    try:
        for wait in (lambda w: w.wait(), lambda w: w.get_future().then(lambda f: f.value()).wait()):
            if ours.rank() != 0:
                dist.barrier(gloo)
            tensor = own(3)
            reference = weakref.ref(tensor)
            work = dist.all_reduce(tensor, group=ours, async_op=True)
            if ours.rank() == 0:
                dist.barrier(gloo)
            wait(work)
            del tensor, work
            until(lambda reference=reference: reference() is None)
    finally:
        gc.enable()


def check_objects(ours, _):
    rank, before = ours.rank(), moved_bytes()
    objects = [{"rank": "x" * peer} for peer in RANKS]
    everyone = [None] * SIZE
    dist.all_gather_object(everyone, objects[rank], ours)
    assert everyone == objects
    everyone = [None] * SIZE if rank == 1 else None
    dist.gather_object(objects[rank], everyone, 1, ours)
    assert everyone == (objects if rank == 1 else None)
    box = [objects[rank]]
    dist.broadcast_object_list(box, 2, ours)
    assert box == [objects[2]]
    dist.scatter_object_list(box, objects if rank == 0 else None, 0, ours)
    assert box == [objects[rank]]
    if rank == 0:
        dist.send_object_list(box, 2, ours)
    elif rank == 2:
        assert (dist.recv_object_list(box, 0, ours), box) == (0, [objects[0]])
    assert moved_bytes() > before


@like_gloo
def check_sparse_all_reduce(group):
    # Rank 0 has no entries.
    dense = own(6, 4) * (own(6, 1) > 1) * group.rank()
    tensors = [dense.to_sparse(), dense.to_sparse(1), (dense * 0).to_sparse()]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]
    between = reduced(own(3), group)
    for work in works:
        work.wait()
    assert all(tensor.is_sparse for tensor in tensors)
    return [tensor.to_dense() for tensor in tensors], between


def check_groups_at_once(ours, _):
    rank, memberships = ours.rank(), [[0, 1], [1, 2], [0, 2], [0, 1], [1]]
    groups = [(ranks, dist.new_group(ranks)) for ranks in memberships]
    mine = [(number, *pair) for number, pair in enumerate(groups) if rank in pair[0]]
    started = []
    for number, ranks, group in mine[:: 1 if rank % 2 else -1]:
        assert dist.get_backend(group) == "bpsr"
        tensor, expected = own(5) + number, sum(data(peer, 5) + number for peer in ranks)
        started.append((dist.all_reduce(tensor, group=group, async_op=True), tensor, expected))
    for work, tensor, expected in started:
        work.wait()
        assert_close(tensor, expected)
    if rank == 1:
        dist.send(own(2), 2, groups[1][1])
    elif rank == 2:
        assert dist.recv(torch.empty(2), group=groups[1][1]) == 1
    for _, _, group in mine:
        dist.destroy_process_group(group)
    with pytest.raises(bpsr.Error, match="destroyed"):
        group.allreduce([own(1)])
    assert_close(reduced(own(2), ours), total(2))


def check_split_groups(ours, _):
    needs_the_dispatcher()
    rank = ours.rank()
    assert (dist.split_group(ours, [[0, 1]]) == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 2)
    part, members = dist.split_group(ours, [[2, 0], [1]]), [1] if rank == 1 else [2, 0]
    assert (part.rank(), dist.get_backend(part)) == (members.index(rank), "bpsr")
    whole = torch.empty(len(members), 3)
    all_gather_single(whole, own(1, 3), part)
    assert_close(whole, torch.cat([data(member, 1, 3) for member in members]))
    alone = dist.split_group(part, [[n] for n in range(part.size())], datetime.timedelta(seconds=7))
    dist.destroy_process_group(part)
    assert_close(reduced(own(3), alone), own(3))
    assert dist.get_backend_impl(alone).options._timeout.total_seconds() == 7
    dist.destroy_process_group(alone)


def check_what_is_not_offered_is_refused(ours, _):
    needs_the_dispatcher()
    c10d = dist.distributed_c10d
    for call in (
        lambda: dist.shrink_group([1], ours),
        lambda: c10d._new_window(group=ours),
        lambda: c10d._get_reconfigure_handle(ours),
        lambda: ours.merge_remote_group(dist.HashStore(), SIZE, group_name="merged"),
    ):
        with pytest.raises((RuntimeError, TypeError), match="support|missing implementation"):
            call()
    with pytest.raises(bpsr.Error, match="one tensor from each rank"):
        ours.allreduce([own(2), own(2)])
    assert_close(reduced(own(2), ours), total(2))


def check_a_destroyed_group_leaves_nothing_behind(*_):
    def use_a_group():
        group, tensor = dist.new_group(), own(4)
        work = dist.all_reduce(tensor, group=group, async_op=True)
        work.get_future().then(lambda _: reduced(tensor, group))
        dist.isend(tensor, dist.get_rank(), group)
        communicator = communicator_of(group)
        things = [communicator._membership.group, communicator._membership, tensor]
        dist.destroy_process_group(group)
        return [weakref.ref(thing) for thing in things]

    things = use_a_group()
    # Another thread may still be returning from the last call.
    until(lambda: gc.collect() >= 0 and not any(thing() is not None for thing in things))


def check_work_and_its_future(ours, gloo):
    tensor = own(4)
    if ours.rank() == 0:
        work = dist.all_reduce(tensor, group=ours, async_op=True)
        future = work.get_future()
        with pytest.raises(bpsr.Error, match="timed out"):
            work.wait(datetime.timedelta(milliseconds=10))
        assert not work.is_completed() and not future.done()
    dist.barrier(gloo)
    if ours.rank() != 0:
        work = dist.all_reduce(tensor, group=ours, async_op=True)
        future = work.get_future()
    assert work.wait() and work.is_completed() and work.is_success() and not work.exception()
    assert_close([future.value(), work.result()], [[total(4)]] * 2)


def check_a_mismatch_fails_every_rank_and_the_next_call_works(ours, _):
    odd = ours.rank() == 1
    with pytest.raises(bpsr.Error) as caught:
        reduced(own(4 + odd), ours)
    assert caught.value.status.name == "MISMATCH"
    work = dist.all_reduce(own(4), ReduceOp.MAX if odd else ReduceOp.SUM, ours, async_op=True)
    with pytest.raises(RuntimeError, match="max"):
        work.get_future().wait()
    assert isinstance(work.exception(), bpsr.Error) and not work.is_success()
    with pytest.raises(bpsr.Error):
        reduced(own(4 + odd).to_sparse(), ours)
    with pytest.raises(bpsr.Error):
        dist.all_reduce_coalesced([own(2 + odd), own(3 - odd)], group=ours)
    assert_close(reduced(own(4), ours), total(4))


def check_a_refused_call_still_counts(ours, _):
    odd = ours.rank() == 1
    with pytest.raises(bpsr.Error, match="can't be combined"):
        reduced(own(4).to(torch.float8_e5m2 if odd else torch.float32), ours)
    with pytest.raises(bpsr.Error, match="must have" if odd else "refused"):
        all_gather_single(torch.empty(SIZE * 2 + odd), own(2), ours)
    with pytest.raises(bpsr.Error, match="add up" if odd else "refused"):
        dist.all_to_all_single(torch.empty(SIZE), own(SIZE + odd), group=ours)
    with pytest.raises(bpsr.Error):
        dist.broadcast(own(2), group=ours, group_src=SIZE if odd else 0)
    assert_close(reduced(own(4), ours), total(4))


def check_barriers(ours, _):
    dist.barrier(ours)
    dist.barrier(ours, async_op=True).get_future().wait()
    try:
        dist.monitored_barrier(ours)
    except (RuntimeError, ValueError) as error:
        # Older versions of torch refuse it before it gets to the backend.
        assert "only implemented for GLOO" in str(error)


run_together(globals(), SIZE)
