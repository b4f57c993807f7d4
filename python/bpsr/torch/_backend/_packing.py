"""Several tensors as the one buffer that an operation needs."""

from collections.abc import Sequence

import torch

from ..._native import Error, Rule
from .. import _streams
from .._memory import Conversion, Memory, check_movable, check_writable, own_view, region_of


class Packed(Memory):
    """A copy of tensors, back to back. One that is only written to needs no filling."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        rule: Rule | None = None,
        *,
        fill: bool,
        convert: Conversion | None = None,
    ) -> None:
        for tensor in tensors:
            check_movable(tensor)
        dtypes = {tensor.dtype for tensor in tensors}
        if len(dtypes) != 1:
            raise Error(f"the list has tensors of {len(dtypes)} dtypes; give tensors of one")
        views = [own_view(tensor) for tensor in tensors]
        sizes = [view.numel() for view in views]
        like = views[0] if convert is None else convert(views[0].new_empty(0))
        buffer = like.new_empty(sum(sizes))
        super().__init__(buffer, rule)
        self.dtype = dtypes.pop()
        self.counts = [size * self.parts for size in sizes]
        self.regions, self.is_staged = [region_of(view) for view in views], True
        self._fills, self._convert = fill, convert
        self._pairs = [
            (view, piece.view(view.shape))
            for view, piece in zip(views, buffer.split_with_sizes(sizes), strict=True)
        ]
        if not fill:
            check_writable(self.regions)

    def prepare(self, was_held: bool) -> None:
        with torch.inference_mode(self.tensor.is_inference()):
            for view, piece in self._pairs if self._fills else ():
                piece.copy_(view if self._convert is None else self._convert(view))

    def write_back(self) -> torch.Tensor:
        for view, piece in self._pairs:
            _streams.write(view, piece)
        return self.tensor
