"""The order of calls, callbacks and barriers, and what a timeout fails."""

import datetime
import functools
import threading
import time

import bpsr
import pytest
import torch
import torch.distributed as dist
from harness import needs_the_dispatcher, run_together
from torch.testing import assert_close

SIZE = 4
MOMENT = datetime.timedelta(milliseconds=50)


def own(count):
    return torch.arange(float(count)) + dist.get_rank()


def total(count):
    return sum(torch.arange(float(count)) + rank for rank in range(SIZE))


def started(tensor, group):
    return dist.all_reduce(tensor, group=group, async_op=True)


def summed(tensor, group):
    return started(tensor, group).get_future().wait()[0]


def check_a_barrier_ends_after_the_earlier_collectives(ours, _):
    """Those that take more bytes, more steps or a turn behind another would end after it."""
    for barrier in (dist.barrier, lambda group: dist.barrier(group, True).get_future().wait()):
        large, sparse = torch.ones(1 << 21), torch.ones(5).to_sparse()
        works = [started(tensor, ours) for tensor in (large, large[::2], sparse)]
        barrier(ours)
        assert all(work.is_completed() for work in works)
        assert large[-2:].tolist() == [SIZE**2, SIZE] and sparse[0] == SIZE


def check_a_wait_or_a_barrier_ends_after_the_callbacks(ours, gloo):
    def halve(tensor, _):
        time.sleep(0.02)
        return tensor.div_(2)

    for end in (lambda work: work.wait(), lambda _: dist.barrier(ours)):
        if ours.rank() != 0:
            dist.barrier(gloo)
        tensor = own(2)
        work, step = started(tensor, ours), functools.partial(halve, tensor)
        last = work.get_future().then(step).then(step)
        if ours.rank() == 0:
            dist.barrier(gloo)
        end(work)
        assert_close([tensor.clone(), last.value()], [total(2) / 4] * 2)
    for _ in range(20):
        future = started(own(2), ours).get_future()
        dist.barrier(ours)
        assert_close(future.value(), [total(2)])


def check_a_barrier_waits_for_no_message(ours, _):
    rank, received = ours.rank(), torch.empty(2)
    calls = [
        lambda: dist.isend(own(2), rank ^ 1, ours),
        lambda: dist.irecv(received, rank ^ 1, ours),
    ]
    for first, second in (calls, calls[::-1]):
        early = first()
        dist.barrier(ours)
        assert second().wait() and early.wait()
        assert_close(received, torch.arange(2.0) + (rank ^ 1))


def check_calls_that_feed_one_another(ours, _):
    other, count = dist.new_group(), SIZE << 16
    shard, whole, dealt = torch.zeros(count // SIZE), torch.zeros(count), torch.zeros(count)
    works = [
        dist.reduce_scatter_tensor(shard, own(count), group=ours, async_op=True),
        dist.all_gather_into_tensor(whole, shard, ours, async_op=True),
        dist.all_to_all_single(dealt, whole, group=other, async_op=True),
    ]
    assert all(work.wait() for work in reversed(works))
    assert_close(dealt, total(count).chunk(SIZE)[ours.rank()].repeat(SIZE))


def check_collectives_in_callbacks_match_whoever_runs_them(ours, _):
    """Rank 0 runs them itself, on finished futures. The others' run on threads, in any order."""

    def nested(number, _):
        time.sleep(0.002 * (number * ours.rank() % 5))
        return dist.all_reduce(own(4) + number, group=ours, async_op=True).get_future().wait()[0]

    futures = []
    for number in range(40):
        future = dist.all_reduce(own(4), group=ours, async_op=True).get_future()
        if ours.rank() == 0:
            future.wait()
        first, second = (functools.partial(nested, n) for n in (number + 100, number))
        futures.append(future.then(first).then(second))
    assert_close(torch.futures.wait_all(futures), [total(4) + SIZE * n for n in range(40)])


def check_two_callbacks_of_one_future_do_not_swap(ours, gloo):
    """On rank 0 the second, attached late, overtakes the first."""
    entered, overtaken = threading.Event(), threading.Event()

    def start(number):
        return dist.all_reduce(own(4) + number, group=ours, async_op=True)

    def first(_):
        entered.set()
        assert ours.rank() != 0 or overtaken.wait(60)
        return start(10)

    if ours.rank() != 0:
        dist.barrier(gloo)
    future = start(0).get_future()
    futures = [future.then(first)]
    if ours.rank() == 0:
        dist.barrier(gloo)
        assert entered.wait(60)
    else:
        futures[0].wait()
    futures.append(future.then(lambda _: start(20)))
    overtaken.set()
    sums = [each.wait().result()[0] for each in futures]
    assert_close(sums, [total(4) + SIZE * number for number in (10, 20)])


def race(parents, target):
    """Callbacks on the parents' futures sum over target, each rank's in another order of time."""
    rank = dist.get_rank()

    def nested(number, _):
        time.sleep(0.002 * (number * rank % 5))
        # Its own callback comes back to the first group.
        future = started(torch.full((2,), float(number)), target).get_future()
        return future.then(lambda done: summed(done.value()[0] + 1, parents[0])).wait()

    futures = []
    for number in range(12):
        future = started(own(2), parents[number % len(parents)]).get_future()
        if rank == 0:
            future.wait()
        if rank == 1:
            future.add_done_callback(lambda _: None)
        futures.append(future.then(functools.partial(nested, number)))
    expected = [(number * target.size() + 1) * parents[0].size() for number in range(12)]
    assert [each[0] for each in torch.futures.wait_all(futures)] == expected


def check_callbacks_do_not_swap_on_another_group(ours, _):
    race([ours, dist.new_group()], dist.new_group())


def check_callbacks_do_not_swap_across_groups_with_different_pasts(*_):
    within, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    if dist.get_rank() < 2:
        dist.barrier(within)
    race([within], across)


def check_callbacks_after_collect_all_do_not_swap(ours, gloo):
    """Nor do those on the futures that it lists. Rank 0 runs them itself, on finished futures."""
    rank, other = ours.rank(), dist.new_group()

    def nested(number, _):
        time.sleep(0.002 * (number * rank % 5))
        return summed(own(2) + number, ours)

    futures = []
    for number in range(12):
        groups = (ours, other, gloo)
        parts = [started(own(1), group).get_future() for group in groups[: 1 + number % 3]]
        if rank == 0:
            torch.futures.wait_all(parts)
        collected = torch.futures.collect_all(parts)
        futures.append(collected.then(functools.partial(nested, number)))
    assert_close(torch.futures.wait_all(futures), [total(2) + SIZE * n for n in range(12)])
    assert all(listed is part for listed, part in zip(collected.value(), parts, strict=True))


def check_collect_all_passes_on_failures(ours, _):
    foreign = torch.futures.Future()
    collected = torch.futures.collect_all([started(own(1), ours).get_future(), foreign])
    foreign.set_exception(KeyError("its own"))
    with pytest.raises(KeyError, match="its own"):
        [each.wait() for each in collected.wait()]
    with pytest.raises(RuntimeError, match="rank"):
        torch.futures.wait_all([started(own(1 + ours.rank()), ours).get_future()])


def check_a_chained_callback_may_wait_for_its_parents_sibling(ours, gloo):
    other = dist.new_group()
    if ours.rank() != 0:
        dist.barrier(gloo)
    future = started(own(1), ours).get_future()
    first = future.then(lambda _: None)
    second = future.then(lambda _: summed(own(2), other))
    third = first.then(lambda _: summed(own(2) + 1, other))
    if ours.rank() == 0:
        dist.barrier(gloo)
    assert_close([second.wait(), third.wait()], [total(2), total(2) + SIZE])


def check_a_long_chain_of_callbacks(ours, gloo):
    if ours.rank() != 0:
        dist.barrier(gloo)
    future = started(own(1), ours).get_future()
    for _ in range(1500):
        future = future.then(lambda done: done.value())
    future = future.then(lambda done: summed(done.value()[0], ours))
    if ours.rank() == 0:
        dist.barrier(gloo)
    assert_close(future.wait(), total(1) * SIZE)


def check_torchs_future_class_is_as_it_was(ours, gloo):
    started(own(1), ours).get_future().then(repr).wait()
    for name in ("then", "add_done_callback", "wait", "value"):
        assert not hasattr(getattr(torch._C.Future, name), "__wrapped__")
    plain = started(own(1), gloo).get_future()
    assert type(plain) is type(torch.futures.collect_all([plain])) is torch._C.Future


def check_a_timeout_fails_only_its_group(ours, gloo):
    hasty = dist.new_group(timeout=MOMENT)
    if ours.rank() == 0:
        with pytest.raises(bpsr.Error) as caught:
            dist.all_reduce(own(1), group=hasty)
        assert caught.value.status == bpsr.Status.TIMEOUT
    dist.barrier(gloo)
    with pytest.raises(bpsr.Error):
        dist.barrier(hasty)
    assert_close(summed(own(3), ours), total(3))
    dist.destroy_process_group(hasty)


def check_aborting_a_group_fails_only_that(ours, _):
    doomed = dist.new_group()
    if ours.rank() == 2:
        dist.distributed_c10d._abort_process_group(doomed)
    else:
        with pytest.raises(bpsr.Error, match="aborted"):
            dist.barrier(doomed)
    assert_close(summed(own(3), ours), total(3))


def check_a_messages_clock_starts_at_its_wait(ours, gloo):
    rank, hasty, tensor = ours.rank(), dist.new_group(timeout=MOMENT), own(2)
    start = dist.isend if rank in (0, 3) else dist.irecv
    work = start(tensor, rank ^ 1, hasty) if rank % 2 == 0 else None
    time.sleep(4 * MOMENT.total_seconds())
    dist.barrier(gloo)
    work = work or start(tensor, rank ^ 1, hasty)
    # A timeout that is given replaces the group's.
    work.wait(datetime.timedelta(seconds=60))
    assert tensor[0] == (0 if rank < 2 else 3)
    dist.barrier(gloo)
    if rank == 0:
        with pytest.raises(bpsr.Error, match="rank 1"):
            dist.recv(tensor, 1, hasty)
    dist.barrier(gloo)


def check_a_call_that_needs_a_receive_starts_its_clock(ours, gloo):
    for tensor in (own(2), own(4)[::2]):
        hasty, alone = dist.new_group(timeout=MOMENT), dist.new_group([0])
        if ours.rank() == 0:
            receive = dist.irecv(tensor, 1, hasty)
            with pytest.raises(bpsr.Error, match="input was to come from"):
                started(tensor, alone).wait(datetime.timedelta(seconds=20))
            assert receive.exception()
        dist.barrier(gloo)


def check_a_monitored_barrier_names_the_late_ranks(ours, gloo):
    needs_the_dispatcher()
    for timeout in (MOMENT, datetime.timedelta(0)):
        watched = dist.new_group([1, 2, 3])
        if ours.rank() == 1:
            with pytest.raises(bpsr.Error, match="Ranks 1, 2 failed to pass") as caught:
                dist.monitored_barrier(watched, timeout, wait_all_ranks=True)
            assert caught.value.late_ranks == (1, 2)
        dist.barrier(gloo)
        dist.monitored_barrier(ours)


run_together(globals(), SIZE)
