"""Several tensors as the one buffer that an operation needs."""

from collections.abc import Sequence

import torch

from ..._native import Error, Rule
from .. import _streams
from .._memory import Memory, check_movable


class Packed(Memory):
    """A copy of tensors, back to back. One that is only written to needs no filling."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], rule: Rule | None = None, *, fill: bool
    ) -> None:
        for tensor in tensors:
            check_movable(tensor)
        dtypes = {tensor.dtype for tensor in tensors}
        if len(dtypes) != 1:
            raise Error(f"the list has tensors of {len(dtypes)} dtypes; give tensors of one")
        sizes = [tensor.numel() for tensor in tensors]
        buffer = tensors[0].detach().new_empty(sum(sizes))
        super().__init__(buffer, rule)
        self.counts = [size * self.parts for size in sizes]
        self._pairs = [
            (tensor.detach(), piece.view(tensor.shape))
            for tensor, piece in zip(tensors, buffer.split_with_sizes(sizes), strict=True)
        ]
        if fill:
            for tensor, piece in self._pairs:
                piece.copy_(tensor)

    def write_back(self) -> torch.Tensor:
        for tensor, piece in self._pairs:
            _streams.write(tensor, piece)
        return self.tensor
