"""Averages that are exact for integers, and that neither overflow nor underflow on the way."""

import itertools
import math
from fractions import Fraction
from typing import Any

import bpsr
import byteps.torch as bps
import torch
from byteps.misc import imagenet18
from byteps.torch.cross_barrier import CrossBarrier
from support import RANK, RANKS, SIZE, backward, close, everyones, raises, same, values
from torch import nn


def near(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 2e-3) -> None:
    """Relative to the largest value, however small that is."""
    peak = expected.abs().max().double()
    close(actual.double() / peak, expected.double() / peak, tolerance)


def check_horovods_integer_averages_are_exact_and_round_toward_zero() -> None:
    for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        edges = [least, least + 1, least // 2, -1 if least else 2, 0, 1, most - 2, most]
        columns = list(itertools.combinations_with_replacement(edges, SIZE))
        mine = torch.tensor([column[RANK] for column in columns], dtype=dtype)
        means = [Fraction(sum(column), SIZE) for column in columns]
        expected = torch.tensor(list(map(math.trunc, means)), dtype=dtype)
        strided = mine.repeat_interleave(2)[::2]
        results = [
            bps.allreduce(mine),
            bps.allreduce_(mine.clone()),
            bps.allreduce_(strided),
            bps.allreduce(mine, compression=bps.Compression.fp16),
            bps.synchronize(bps.allreduce_async(mine, average=True)),
            bps.grouped_allreduce([mine])[0],
            bps.grouped_allreduce_([mine.clone()])[0],
            bps.allgather(bps.reducescatter(mine)),
            bps.allgather(bps.synchronize(bps.grouped_reducescatter_async([mine]))[0]),
            bps.allreduce(mine.to_sparse()).to_dense(),
        ]
        for number, result in enumerate(results):
            assert result.dtype == dtype and result.tolist() == expected.tolist(), (dtype, number)
        assert bps.push_pull(mine).tolist() == list(map(math.floor, means))
    assert bps.allreduce(torch.tensor(-1 - (RANK == 0))).item() == -1
    with raises(bpsr.Error):
        bps.allreduce(torch.ones(1, dtype=torch.int8 if RANK else torch.int32))


def check_a_rank_that_has_joined_is_zeros_in_an_integer_average() -> None:
    if RANK:
        assert bps.allreduce(torch.tensor([-3, 3])).tolist() == [-2, 2]


def check_integers_are_scaled_before_they_are_rounded() -> None:
    mine = torch.tensor([100, -100, RANK], dtype=torch.int8)
    assert bps.allreduce(mine, op=bps.Sum, postscale_factor=1 / SIZE).tolist() == [100, -100, 1]
    assert bps.allreduce(mine, prescale_factor=8, postscale_factor=1 / 8).tolist() == [100, -100, 1]
    assert bps.allreduce(mine[2], postscale_factor=2).item() == 3


def check_scale_factors_on_float16() -> None:
    data = torch.tensor([[40000, 2**-20, -3.0]] * SIZE, dtype=torch.half)
    for op, before, after in [
        (bps.Sum, 1, 1 / SIZE),
        (bps.Sum, 1 / SIZE, 1),
        (bps.Average, 2**-12, 2**12),
        (bps.Average, 2**12, 2**-12),
    ]:
        options: Any = {"op": op, "prescale_factor": before, "postscale_factor": after}
        same(bps.allreduce(data, **options), data)
        same(bps.allreduce_(data.clone(), **options), data)
        same(bps.reducescatter(data, **options), data[:1])
        same(bps.allreduce(data.to_sparse(), **options).to_dense(), data)


def check_sparse_averages_in_narrow_types() -> None:
    for dtype in (torch.half, torch.bfloat16, torch.float, torch.double):
        limits = torch.finfo(dtype)
        data = torch.tensor([limits.max, 0, limits.tiny * limits.eps], dtype=dtype)
        same(bps.allreduce(data.to_sparse()).to_dense(), data)
    repeats = [40000.0] * (SIZE if RANK == 0 else 0)
    indices = torch.zeros(1, len(repeats), dtype=torch.int64)
    mine = torch.sparse_coo_tensor(indices, repeats, (1,), dtype=torch.half, check_invariants=True)
    assert bps.allreduce(mine).to_dense().item() == 40000


def check_compression_fp16_takes_any_range() -> None:
    fp16 = bps.Compression.fp16
    for size, dtype in [(1e-30, torch.float), (1e6, torch.float), (1e200, torch.double)]:
        data = size * everyones("range", SIZE, 5, dtype=dtype)
        mine = data[RANK].clone().requires_grad_()
        near(bps.push_pull(mine, compression=fp16), data.mean(0))
        near(bps.grouped_allreduce([mine], op=bps.Sum, compression=fp16)[0], data.sum(0))
        near(
            bps.reducescatter(mine, compression=fp16, prescale_factor=3)[0], 3 * data.mean(0)[RANK]
        )
        backward((bps.allreduce(mine, compression=fp16) * data[RANK]).sum())
        assert mine.grad is not None
        near(mine.grad, data.mean(0))
    mine = torch.tensor([1e6, torch.inf if RANK == 1 else 0])
    close(bps.allreduce(mine, compression=fp16), torch.tensor([1e6, torch.inf]), 1e-3)
    assert bps.allreduce(torch.empty(0), compression=fp16).shape == (0,)


def check_gradients_keep_their_range() -> None:
    fp16 = bps.Compression.fp16
    for size, dtype, options in [
        (2**-22, torch.half, {"gradient_predivide_factor": 64}),
        (30000, torch.half, {"gradient_predivide_factor": 1 / 64, "compression": fp16}),
        (1e-9, torch.float, {"gradient_predivide_factor": 64, "compression": fp16}),
        (1e9, torch.float, {"compression": fp16}),
    ]:
        parameter = nn.Parameter(torch.zeros(2, dtype=dtype))
        bps.DistributedOptimizer(torch.optim.SGD([parameter]), **options)
        parameter.backward(gradient := torch.tensor([size, -2 * size], dtype=dtype))
        assert parameter.grad is not None
        near(parameter.grad, gradient)
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = CrossBarrier(model, torch.optim.SGD(model.parameters(), lr=1), compression=fp16)
    for _ in range(2):
        backward(model(torch.tensor([1e-12 * RANK])))
        optimizer.step()
    near(model.weight.detach(), torch.tensor([[-2e-12 * sum(RANKS) / SIZE]]))


def check_sparse_float16_gradients() -> None:
    words = nn.Embedding(3, 1, sparse=True, dtype=torch.half)
    bps.DistributedOptimizer(torch.optim.SGD(words.parameters()))
    words(torch.tensor([1])).backward(torch.tensor([[40000]], dtype=torch.half))
    assert words.weight.grad is not None
    assert words.weight.grad.to_dense().flatten().tolist() == [0, 40000, 0]


def check_master_weights_get_all_of_a_scaled_gradient() -> None:
    half, master = nn.Parameter(torch.zeros(2, dtype=torch.half)), nn.Parameter(torch.zeros(2))
    optimizer = imagenet18.DistributedOptimizer(
        torch.optim.SGD([master], lr=1), half=True, fp16_params=[half], fp32_params=[master]
    )
    half.backward(torch.tensor([60000, 2**-24], dtype=torch.half))
    optimizer.step()
    assert master.tolist() == [-60000 / 1024, -(2**-34)]


def check_sync_batch_norm_of_float16_with_a_variance_beyond_it() -> None:
    batches = [(400 * values(rank, 6, 3)).half() for rank in RANKS]
    layer, plain = bps.SyncBatchNorm(3, dtype=torch.half), nn.BatchNorm1d(3)
    expected = plain(torch.cat(batches).float()).chunk(SIZE)[RANK]
    near(layer(batches[RANK]).detach(), expected.detach())
    assert layer.running_var is not None and plain.running_var is not None
    near(layer.running_var, plain.running_var)
