"""ElasticSampler in the loops that scripts have."""

import copy
import itertools
from typing import Any

import byteps.torch as bps
from support import RANK, SIZE
from torch.utils.data import DataLoader

EPOCHS, BATCH = 3, 2


class Interrupted(Exception):
    pass


def batches_of(style: str, count: int, drop_last: bool, stop: int | None) -> list[Any]:
    """After commit number stop, a new sampler goes on from the state, as a newcomer's would."""
    seen: list[Any] = []

    def train(state: Any) -> None:
        sampler = state.sampler
        loader = DataLoader(range(count), BATCH, sampler=sampler, drop_last=drop_last)
        for epoch in range(state.epoch, EPOCHS):
            state.epoch = epoch
            if style == "start":
                sampler.set_epoch(state.epoch)
            for index, batch in enumerate(loader):
                seen.append((state.epoch, batch.tolist()))
                sampler.record_batch(index, BATCH)
                state.save()
                if len(seen) == stop:
                    raise Interrupted
            if style != "start":
                sampler.set_epoch(state.epoch + (style == "end, with the next"))

    state = bps.elastic.TorchState(sampler=bps.elastic.ElasticSampler(range(count)), epoch=0)
    try:
        train(state)
    except Interrupted:
        if RANK % 2:
            state.sampler = bps.elastic.ElasticSampler(range(count))
        state.restore()
        train(state)
    return seen


def check_every_epoch_is_whole_wherever_the_loop_sets_it_or_is_restored() -> None:
    styles = ("start", "end", "end, with the next")
    for style, count, drop_last in itertools.product(styles, (16, 19), (False, True)):
        whole = batches_of(style, count, drop_last, None)
        each = 2 + (count == 19 and not drop_last)
        assert [epoch for epoch, _ in whole] == sorted([*range(EPOCHS)] * each), (style, count)
        for stop in range(1, len(whole) + 1):
            assert batches_of(style, count, drop_last, stop) == whole, (style, count, stop)


def check_the_present_epoch_keeps_its_position() -> None:
    sampler = bps.elastic.ElasticSampler(range(10 * SIZE))
    order = list(sampler)
    sampler.record_batch(0, 3)
    sampler.set_epoch(0)
    assert list(sampler) == list(copy.deepcopy(sampler)) == order[3:]
    for position in (7, 10):
        sampler.load_state_dict({"epoch": 0, "processed_num": position * SIZE})
        sampler.set_epoch(0)
        assert list(sampler) == order[position:]
