"""A sampler that deals out what is left of an epoch, to however many ranks there are."""

import operator
from collections.abc import Iterator, Mapping, Sized

import torch
from torch.utils.data import Sampler

from ... import _current
from ..._frameworks.basics import rank, size


class ElasticSampler(Sampler[int]):
    """As DistributedSampler, but with a position in the epoch, which record_batch moves on.

    All ranks have the same position, so any one's state is the whole job's. As in
    DistributedSampler, a few indices are repeated to give the ranks equally many.
    """

    __module__ = "bpsr.torch.elastic"

    _is_short = False
    """Less than a whole batch is left for each rank."""
    _is_dealt = False
    """An iterator has run out."""
    _generation: int | None = None
    """The job's, if batches have been recorded or dealt out since the position was last set."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = self.processed_num = self._start = 0

    def set_epoch(self, epoch: int) -> None:
        """Starts a whole epoch, whether it is called at the start of each or at the end.

        The present epoch keeps its position, so that a retry may call this, unless the loop has
        just reached its end.
        """
        resumes = epoch == self.epoch and not self._has_just_ended()
        self.load_state_dict(self.state_dict() if resumes else {"epoch": epoch, "processed_num": 0})

    def _has_just_ended(self) -> bool:
        # A loader with drop_last takes the last few indices, and makes no batch of them.
        is_over = self.processed_num >= len(self.dataset) or (self._is_short and self._is_dealt)
        return is_over and self._generation == _generation()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Every rank has trained on one more batch of batch_size. Call it before commit."""
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size is {batch_size}; give 1 or more")
        self.processed_num = min(self.processed_num + batch_size * size(), len(self.dataset))
        self._is_short = 0 < self._share_after(self.processed_num) < batch_size
        self._generation = _generation()

    def state_dict(self) -> dict[str, int]:
        state = {"epoch": self.epoch, "processed_num": self.processed_num}
        return state | {"is_short": 1} if self._is_short else state

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch = operator.index(state_dict["epoch"])
        self.processed_num = operator.index(state_dict["processed_num"])
        self._is_short = bool(state_dict.get("is_short"))
        self.reset()

    def reset(self) -> None:
        """From now on, iterating leaves out what has been recorded so far."""
        self._start, self._is_dealt, self._generation = self.processed_num, False, None

    def _share_after(self, position: int) -> int:
        return -(-max(len(self.dataset) - position, 0) // size())

    def __len__(self) -> int:
        return self._share_after(self._start)

    def __iter__(self) -> Iterator[int]:
        count = len(self.dataset)
        order = torch.arange(count, device="cpu")
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(count, generator=generator, device="cpu")
        places = self._start + rank() + size() * torch.arange(len(self), device="cpu")
        return self._deal(order[places % max(count, 1)].tolist())

    def _deal(self, indices: list[int]) -> Iterator[int]:
        yield from indices
        self._is_dealt, self._generation = True, _generation()


def _generation() -> int:
    return 0 if (job := _current.peek()) is None else job.generation().number
