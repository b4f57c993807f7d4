"""The calls on tensors and objects."""

import copy
import warnings
from typing import Any
from unittest import mock

import bpsr
import byteps.torch as bps
import torch
from bpsr.torch._memory import Memory
from byteps.common.exceptions import HorovodInternalError
from byteps.torch import ops
from support import (
    RANK,
    RANKS,
    SIZE,
    backward,
    close,
    everyones,
    network,
    raises,
    same,
    values,
    weights,
)


def check_push_pull_on_every_type() -> None:
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64):
        data = everyones("whole", 7, 3, dtype=dtype)
        same(bps.push_pull(data[RANK], False, "t"), data.sum(0).to(dtype))
        same(bps.push_pull(data[RANK], name="t"), (data.sum(0) // SIZE).to(dtype))
    for dtype in (torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat):
        data = everyones("real", 50, dtype=dtype)
        mine = data[RANK].clone()
        close(bps.push_pull(mine, name="t"), data.mean(0), 4 * torch.finfo(dtype).eps)
        same(mine, data[RANK])


def check_scalars_and_empty_tensors() -> None:
    for shape in ((), (0,), (1, 0, 2)):
        data = everyones("shape", *shape)
        close(bps.push_pull(data[RANK], name="shape"), data.mean(0))
        close(bps.allreduce_(data[RANK].clone(), op=bps.Sum), data.sum(0))
        same(bps.broadcast(data[RANK], 1), data[1])
        same(bps.allgather(data[RANK]), data.flatten(0, 1) if shape else data)


def check_handles_match_by_name_in_any_order() -> None:
    data = [everyones(index, 10 + index) for index in range(6)]
    order = [(index + RANK) % 6 for index in range(6)]
    assert bps.declare("unneeded") == 0
    handles = {i: ops.push_pull_async(data[i][RANK], name=f"n{i}", priority=i) for i in order}
    for index, handle in sorted(handles.items()):
        assert isinstance(handle, int)
        close(bps.synchronize(handle), data[index].mean(0))
        assert bps.poll(handle) and bps.synchronize(handle) is None


def check_poll_is_false_until_all_have_called() -> None:
    if RANK == 0:
        handle = bps.allreduce_async(torch.ones(1), name="late")
        assert not bps.poll(handle)
    bps.barrier()
    bps.synchronize(handle if RANK == 0 else bps.allreduce_async(torch.ones(1), name="late"))


def check_in_place_forms_on_any_layout() -> None:
    data = everyones("layout", 6, 4)
    for call in (bps.byteps_push_pull, ops.push_pull_async_inplace, bps.allreduce_async_):
        mine = data[RANK].t().contiguous().t() if RANK % 2 else data[RANK].clone()
        assert bps.synchronize(call(mine)) is mine
        close(mine, data.mean(0))
    mine = data[RANK].clone()
    ops.push_pull_inplace(mine[:, ::2], average=False)
    close(mine[:, ::2], data.sum(0)[:, ::2])
    same(mine[:, 1::2], data[RANK][:, 1::2])


def check_calls_on_memory_in_flight_run_in_order() -> None:
    """Rank 0 makes all of its calls before any can start."""
    for dtype, step in [(torch.float, 1), (torch.float, 2), (torch.half, 1), (torch.int32, 1)]:
        mine = torch.full([SIZE * step], RANK, dtype=dtype)[::step]
        if RANK:
            bps.barrier()
        named: Any = ({"name": f"step {number}"} for number in range(9))
        started = [
            bps.allreduce_async_(mine, op=bps.Sum, postscale_factor=2, **next(named)),
            bps.allgather_async(mine, **next(named)),
            bps.allreduce_async(mine, prescale_factor=-1, **next(named)),
            bps.broadcast_async(mine, 0, **next(named)),
            bps.allreduce_async_(mine[:2], op=bps.Sum, prescale_factor=2, **next(named)),
            bps.reducescatter_async(mine, prescale_factor=2, **next(named)),
            bps.alltoall_async(mine, **next(named)),
            bps.allreduce_async_(mine, op=bps.Sum, **next(named)),
        ]
        if not RANK:
            bps.barrier()
        last = bps.allreduce(mine, compression=bps.Compression.fp16, **next(named))
        results = [bps.synchronize(handle).tolist() for handle in started]
        first = 2 * sum(RANKS)
        second = [2 * SIZE * first] * 2 + [first] * (SIZE - 2)
        assert results[1:4] == [[first] * SIZE**2, [-first] * SIZE, [first] * SIZE]
        assert results[5:7] == [[2 * second[RANK]], [second[RANK]] * SIZE]
        assert mine.tolist() == last.tolist() == [SIZE * each for each in second]


def check_a_call_that_ends_while_the_next_is_copying_its_output() -> None:
    def copy_and_let_it_end(memory: Memory) -> torch.Tensor:
        stale = convert(memory).contiguous()
        if not RANK and not ended:
            ended.append(True)
            bps.barrier()
            bps.synchronize(first)
        return stale

    convert = Memory._converted
    for step, factor in [(1, 2), (2, 1)]:
        mine, ended = torch.ones(4), []
        if RANK:
            bps.barrier()
        first = bps.allreduce_async_(mine, op=bps.Sum, name="first")
        with mock.patch.object(Memory, "_converted", copy_and_let_it_end):
            second = bps.allreduce_async(mine[::step], name="second", prescale_factor=factor)
        assert bps.synchronize(second).tolist() == [factor * SIZE] * (4 // step)
        if RANK:
            bps.synchronize(first)


def check_the_gradient_count_wraps() -> None:
    ops.byteps_torch_set_num_grads(2)
    data = everyones("count", 3)
    for expected in (1, 2, 1):
        handle, count = ops.push_pull_group_sync_inplace(data[RANK].clone(), name="g")
        close(bps.synchronize(handle), data.mean(0))
        assert count == expected


def check_allreduce_ops_and_scale_factors() -> None:
    data = everyones("ops", 9)
    results = {bps.Sum: data.sum(0), bps.Average: data.mean(0), bps.Product: data.prod(0)}
    for op, expected in (results | {bps.Min: data.amin(0), bps.Max: data.amax(0)}).items():
        close(bps.allreduce(data[RANK], op=op), expected)
    factors: dict[str, Any] = {"prescale_factor": -2, "postscale_factor": 0.25, "op": bps.Max}
    close(bps.allreduce(data[RANK], **factors), data.amin(0) / -2)
    close(bps.allreduce_(data[RANK].clone(), **factors), data.amin(0) / -2)


def check_compression() -> None:
    data, fp16 = everyones("half", 40), bps.Compression.fp16
    expected = data.half().float().mean(0).half().float()
    same(bps.push_pull(data[RANK], compression=fp16), expected)
    same(bps.allreduce(data[RANK], compression=fp16), expected)
    assert fp16.compress(torch.arange(3))[0].dtype == torch.int64


def check_grouped_forms() -> None:
    data = [everyones("a", 8, 2), everyones("b", 4, dtype=torch.float64)]
    mine, means = [each[RANK] for each in data], [each.mean(0) for each in data]
    for name in (None, "group"):
        close(bps.grouped_allreduce(mine, name=name), means)
        copies = [each.clone() for each in mine]
        bps.grouped_allreduce_(copies, name=name)
        close(copies, means)
        same(bps.grouped_allgather(mine, name), [each.flatten(0, 1) for each in data])
        close(bps.grouped_reducescatter(mine, name), [each.chunk(SIZE)[RANK] for each in means])
    assert bps.grouped_allreduce([]) == []


def check_broadcast() -> None:
    data = everyones("broadcast", 3, 5)
    same(bps.broadcast(data[RANK], 2), data[2])
    mine = data[RANK].clone() if RANK == 3 else torch.full((3, 5), torch.nan)
    assert bps.broadcast_(mine, 3, "b") is mine
    same(mine, data[3])


def check_many_uneven_allgathers_in_flight() -> None:
    parts = [[values((i, rank), (rank + i) % 3, 2) for rank in RANKS] for i in range(40)]
    with torch.inference_mode():
        handles = [bps.allgather_async(each[RANK]) for each in parts]
    for handle, each in zip(handles, parts, strict=True):
        same(bps.synchronize(handle), torch.cat(each))


def check_alltoall() -> None:
    data = everyones("even", 2 * SIZE, 3)
    same(bps.alltoall(data[RANK]), data[:, 2 * RANK : 2 * RANK + 2].flatten(0, 1))
    blocks = [[values((a, b), (a + 2 * b) % 3, 2) for b in RANKS] for a in RANKS]
    mine, splits = torch.cat(blocks[RANK]), [len(block) for block in blocks[RANK]]
    incoming = [row[RANK] for row in blocks]
    expected = torch.cat(incoming), torch.tensor(list(map(len, incoming)), dtype=torch.int32)
    same(bps.alltoall(mine, splits), expected)
    same(bps.synchronize(bps.alltoall_async(mine, torch.tensor(splits))), expected)


def check_reducescatter_with_rows_left_over() -> None:
    for rows in (2, 7):
        data = everyones("scatter", rows, 3)
        close(bps.reducescatter(data[RANK]), data.mean(0).tensor_split(SIZE)[RANK])
        handle = bps.reducescatter_async(data[RANK], op=bps.Sum, postscale_factor=3)
        close(bps.synchronize(handle), 3 * data.sum(0).tensor_split(SIZE)[RANK])


def check_sparse_allreduce() -> None:
    data = everyones("sparse", 9, 2) * (everyones("mask", 9, 1) > 0.5)
    data[1] = 0
    mine = data[RANK].to_sparse(1)
    close(bps.sparse_allreduce_async(mine, "s", bps.Sum)().to_dense(), data.sum(0))
    close(bps.allreduce(mine).to_dense(), data.mean(0))


def check_calls_are_differentiable() -> None:
    def gradient(call: Any, upstream: torch.Tensor) -> Any:
        tensor = values(RANK, SIZE, 2).requires_grad_()
        backward(call(tensor).mul_(upstream[RANK]).sum())
        return tensor.grad

    up, tall, short = everyones("up", SIZE, 2), everyones("t", SIZE**2, 2), everyones("s", 1, 2)
    close(gradient(lambda x: bps.push_pull(x, name="d"), up), up.mean(0))
    close(gradient(lambda x: bps.allreduce(x, op=bps.Sum, prescale_factor=2), up), 2 * up.sum(0))
    close(gradient(lambda x: bps.grouped_allreduce([x])[0], up), up.mean(0))
    close(gradient(lambda x: bps.broadcast(x, 1), up), up.mean(0) * (RANK == 1))
    close(gradient(bps.allgather, tall), tall.mean(0).chunk(SIZE)[RANK])
    close(gradient(bps.alltoall, up), up[:, RANK])
    close(gradient(bps.reducescatter, short), short[:, 0])
    with raises(NotImplementedError, "Max has no gradient"):
        gradient(lambda x: bps.allreduce(x, op=bps.Max), up)


def check_objects_of_different_sizes_without_names() -> None:
    for value in ({"a": 1}, {"b": list(range(999))}):
        assert bps.broadcast_object(value if RANK == 2 else None, root_rank=2) == value
    assert bps.allgather_object("x" * RANK) == ["x" * rank for rank in RANKS]


def check_broadcast_parameters_in_every_form() -> None:
    for form in ("state_dict", "named_parameters", "parameters"):
        model = network(RANK)
        bps.broadcast_parameters(getattr(model, form)(), root_rank=1)
        same(weights(model), weights(network(1)))
    with raises(ValueError, "epoch can't be broadcast"):
        bps.broadcast_parameters({"epoch": 3}, 0)


def check_optimizer_state_that_only_the_root_has() -> None:
    def loaded() -> torch.optim.Adam:
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.25, betas=(0.5, 0.75))
        backward(model[0](values(0, 2, 6)).sum())
        optimizer.step()
        optimizer.state[next(model.parameters())]["nothing"] = None
        return optimizer

    model = network()
    optimizer = loaded() if RANK == 0 else torch.optim.Adam(model.parameters())
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    same(optimizer.state_dict(), loaded().state_dict())
    same(weights(model), weights(network()))
    stateless = torch.optim.SGD(model.parameters(), lr=1 + RANK, weight_decay=0.5)
    bps.broadcast_optimizer_state(stateless, root_rank=2)
    assert stateless.param_groups[0]["lr"] == 3 and not stateless.state
    same(weights(model), weights(network()))


def check_process_sets() -> None:
    data = everyones("sets", 4)
    evens, odds = bps.add_process_set([2, 0]), bps.add_process_set(bps.ProcessSet([1, 3]))
    mine, other = (odds, evens) if RANK % 2 else (evens, odds)
    assert (mine.rank(), mine.size(), other.rank(), other.included()) == (RANK // 2, 2, -1, False)
    close(bps.allreduce(data[RANK], process_set=mine), data[mine.ranks].mean(0))
    same(bps.allgather(data[RANK], process_set=mine), data[mine.ranks].flatten())
    same(bps.broadcast(data[RANK], mine.ranks[1], process_set=mine), data[mine.ranks[1]])
    assert bps.broadcast_object(RANK, mine.ranks[1], process_set=mine) == mine.ranks[1]
    bps.barrier(mine)
    with raises(ValueError, "is not in"):
        bps.allreduce(data[RANK], process_set=other)
    with raises(ValueError, "same ranks"):
        bps.add_process_set([0, 2])
    assert bps.remove_process_set(evens) and bps.remove_process_set(odds)
    assert not bps.remove_process_set(bps.global_process_set)
    with raises(ValueError, "not registered"):
        bps.barrier(mine)


def check_a_refused_call_fails_its_peers_and_keeps_them_in_step() -> None:
    data = everyones("refused", SIZE)
    mistakes: list[tuple[Any, dict[str, Any]]] = [
        (bps.push_pull, {"tensor": [1.0], "name": "r"}),
        (bps.allreduce, {"op": "sum"}),
        (bps.push_pull, {"average": bps.Sum}),
        (bps.allreduce, {"average": "loss"}),
        (bps.byteps_push_pull, {"version": bps.Compression.fp16}),
        (bps.allreduce_, {"tensor": torch.ones(1).expand(SIZE)}),
        (bps.allgather, {"tensor": torch.ones(2, device="meta")}),
        (bps.alltoall, {"splits": [1]}),
        (bps.reducescatter, {"tensor": torch.tensor(1.0)}),
    ]
    for call, mistake in mistakes:
        right = {"tensor": data[RANK].clone(), "name": mistake.get("name")}
        with raises(ValueError if RANK == 1 else bpsr.Error):
            result = call(**right | (mistake if RANK == 1 else {}))
            assert isinstance(result, int)
            bps.synchronize(result)
        close(bps.allreduce(data[RANK], name=mistake.get("name")), data.mean(0))
    for call, given in [(bps.allgather, data), (bps.grouped_allgather, [data])]:
        with raises(ValueError, "name is .* by keyword"):
            call(given, bps.global_process_set)


def check_mismatched_shapes_are_errors() -> None:
    with raises(HorovodInternalError):
        bps.allreduce(torch.ones(1 + RANK))
    with raises(bps.HorovodInternalError):
        bps.grouped_allreduce([torch.ones(1 + RANK)] * 3, compression=bps.Compression.fp16)
    for call in (bps.push_pull, lambda tensor: bps.broadcast(tensor, 0)):
        with raises(bpsr.Error, "shape"):
            call(torch.ones(2, 3) if RANK else torch.ones(3, 2))
    with raises(bpsr.Error):
        bps.allgather(torch.ones(1, 2, 3) if RANK else torch.ones(1, 3, 2))


def check_what_is_absent_says_so() -> None:
    with raises(NotImplementedError, "no Adasum"):
        bps.allreduce(torch.ones(1), op=bps.Adasum)
    with warnings.catch_warnings(record=True) as caught:
        bps.start_timeline("timeline.json")
    assert "BYTEPS_TRACE_ON" in str(caught[0].message)
    assert not (bps.mpi_enabled() or bps.gloo_built())
    assert (bps.cross_rank(), bps.cross_size(), bps.is_homogeneous()) == (0, 1, True)
    assert (bps.local_rank(), bps.local_size()) == (RANK, SIZE)


def check_sync_batch_norm_with_uneven_batches() -> None:
    batches = [(100 + values(rank, rank, 3, 5)).requires_grad_() for rank in RANKS]
    upstream = [values(("up", rank), rank, 3, 5) for rank in RANKS]
    layer, plain = bps.SyncBatchNorm(3), torch.nn.BatchNorm1d(3)
    copies = copy.deepcopy(batches)
    output, expected = layer(batches[RANK]), plain(torch.cat(copies))
    backward((output * upstream[RANK]).sum())
    backward((expected * torch.cat(upstream)).sum())
    close(output, expected.split(list(RANKS))[RANK], 1e-4)
    close(batches[RANK].grad, copies[RANK].grad, 1e-4)
    close(layer.state_dict(), plain.state_dict(), 1e-4)
    close(layer.eval()(batches[3]), plain.eval()(batches[3]), 1e-4)
