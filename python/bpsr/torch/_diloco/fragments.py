"""The global weights and the outer optimizer. They stay in host memory."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ..._arrays import Array
from ..._compression_state import GradientState
from .options import Options
from .weights import Split, shard_of, split_of


class Run:
    """The tensors of a fragment that are split in one way, end to end."""

    def __init__(self, name: str, split: Split, tensors: Mapping[str, Tensor]) -> None:
        self.name, self.split, self._tensors = name, split, tensors
        shards = [shard_of(each) for each in tensors.values()]
        is_double = any(shard.dtype == torch.float64 for shard in shards)
        self._counts = [shard.numel() for shard in shards]
        self.outer: Array = np.zeros((2, sum(self._counts)), "f8" if is_double else "f4")
        """The global weights, and their momentum."""
        self.compression = GradientState()

    def _beside(self, flat: Array) -> Iterator[tuple[Tensor, Tensor]]:
        pieces = torch.from_numpy(flat).split_with_sizes(self._counts)
        for tensor, piece in zip(self._tensors.values(), pieces, strict=True):
            shard = shard_of(tensor)
            yield shard, piece.view(shard.shape)

    def global_weights(self) -> dict[str, Tensor]:
        pieces = (piece for _, piece in self._beside(self.outer[0].copy()))
        return {
            name: torch.view_as_complex(piece.clone()) if tensor.is_complex() else piece
            for (name, tensor), piece in zip(self._tensors.items(), pieces, strict=True)
        }

    def local(self) -> Array:
        flat: Array = np.empty_like(self.outer[0])
        for shard, piece in self._beside(flat):
            piece.copy_(shard)
        return flat

    def set_local(self, flat: Array) -> None:
        for shard, piece in self._beside(flat):
            shard.copy_(piece)

    def start_from_local(self) -> None:
        self.outer[0], self.outer[1] = self.local(), 0

    def change(self) -> Array:
        """Global minus local. What a 16-bit weight can't hold of the global one is no change."""
        flat: Array = self.outer[0].copy()
        for shard, piece in self._beside(flat):
            piece.copy_(piece.to(shard.dtype)).sub_(shard.cpu())
        return flat

    def step(self, change: Array, options: Options) -> None:
        """In NumPy, which fuses no product with a sum, so all processors give the same bits."""
        weights, momentum = self.outer
        with np.errstate(all="ignore"):
            momentum *= options.outer_momentum
            momentum += change
            weights -= options.outer_lr * (change + options.outer_momentum * momentum)

    def mix(self, alpha: float) -> None:
        """Local becomes alpha parts itself, and the rest global."""
        for shard, piece in self._beside(self.outer[0]):
            target = piece.to(shard.device)
            shard.copy_(target.lerp(shard.to(target.dtype), alpha) if alpha else target)


@dataclasses.dataclass
class Fragment:
    runs: list[Run]
    has_news: bool = False
    """This replica has stepped since it last sent the fragment."""


def cut(trained: Mapping[str, Tensor], count: int) -> list[Fragment]:
    """Into at most count fragments of whole tensors, of about one size."""
    shares: list[dict[Split, dict[str, Tensor]]] = [{} for _ in range(min(count, len(trained)))]
    sizes = [0] * len(shares)
    for name, tensor in sorted(trained.items(), key=lambda item: -item[1].numel()):
        lightest = sizes.index(min(sizes))
        sizes[lightest] += tensor.numel()
        shares[lightest].setdefault(split_of(tensor), {})[name] = tensor
    return [
        Fragment([Run(f"DiLoCo {number}.{at}", *each) for at, each in enumerate(share.items())])
        for number, share in enumerate(shares)
    ]
