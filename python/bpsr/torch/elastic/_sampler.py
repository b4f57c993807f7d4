"""A sampler that deals out what is left of an epoch, to however many ranks there are."""

import operator
from collections.abc import Iterator, Mapping, Sized

import torch
from torch.utils.data import Sampler

from .._training.process_sets import current_job


class ElasticSampler(Sampler[int]):
    """As DistributedSampler, but with a position in the epoch, which record_batch moves on.

    All ranks have the same position, so any one's state is the whole job's. As in
    DistributedSampler, a few indices are repeated to give the ranks equally many.
    """

    __module__ = "bpsr.torch.elastic"

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = self.processed_num = self._start = 0

    def set_epoch(self, epoch: int) -> None:
        """Starts another epoch. The present one keeps its position, so a retry may call this."""
        done = self.processed_num if epoch == self.epoch else 0
        self.load_state_dict({"epoch": epoch, "processed_num": done})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Every rank has trained on one more batch of batch_size. Call it before commit."""
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size is {batch_size}; give 1 or more")
        done = self.processed_num + batch_size * current_job().size
        self.processed_num = min(done, len(self.dataset))

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch = operator.index(state_dict["epoch"])
        self.processed_num = operator.index(state_dict["processed_num"])
        self.reset()

    def reset(self) -> None:
        """From now on, iterating leaves out what has been recorded so far."""
        self._start = self.processed_num

    def __len__(self) -> int:
        return -(-max(len(self.dataset) - self._start, 0) // current_job().size)

    def __iter__(self) -> Iterator[int]:
        count, job = len(self.dataset), current_job()
        order = torch.arange(count, device="cpu")
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(count, generator=generator, device="cpu")
        places = self._start + job.rank + job.size * torch.arange(len(self), device="cpu")
        return iter(order[places % max(count, 1)].tolist())
