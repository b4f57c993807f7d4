"""DistributedDataParallel."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._frameworks.compression_params import Params, choose
from .compression import Compression, Compressor
from .exchange import Recipe
from .process_sets import current_job, global_process_set
from .reducer import Reducer
from .state import broadcast_parameters


class DistributedDataParallel(torch.nn.Module):
    """Starts from rank 0's weights, and makes backward return with the gradients averaged."""

    __module__ = "byteps.torch.parallel"

    _generation = 0

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        broadcast_buffers: bool = True,
        compression: Compressor = Compression.none,
        *,
        compression_params: Params = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        super().__init__()
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError("device_ids names several devices; start one process for each")
        self.module = module
        self.device_ids = device_ids
        self.broadcast_buffers = broadcast_buffers
        self._recipe = Recipe(compression, choice=choose(compression_params), scaler=scaler)
        self._reducer: Reducer | None = None
        if current_job().generation().number == 0:
            self._copy_weights_of(0)
        self._tracking()

    def _copy_weights_of(self, root: int) -> None:
        broadcast_parameters([*self.module.named_parameters(), *self.module.named_buffers()], root)

    def _catch_up(self) -> None:
        """An elastic job's newcomer makes its model alone, so the ranks can only meet later."""
        generation = current_job().generation()
        if generation.number not in (0, self._generation):
            self._copy_weights_of(generation.holder)
            self._generation = generation.number

    def _tracking(self) -> Reducer:
        if self._reducer is None:
            self._reducer = Reducer(self._recipe, global_process_set)
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        self._reducer.track(self.module.parameters(), names)
        return self._reducer

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other parameters, and hooks them if it is ever trained."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_reducer": None}

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if torch.is_grad_enabled():
            self._catch_up()
        if self.broadcast_buffers:
            broadcast_parameters(self.module.named_buffers(), 0, "Buffer.")
        if torch.is_grad_enabled():
            self._tracking().expect_gradients()
        return self.module(*inputs, **options)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within this, gradients accumulate locally. The next backward outside averages them."""
        reducer = self._tracking()
        before, reducer.is_paused = reducer.is_paused, True
        try:
            yield
        finally:
            reducer.is_paused = before

    def synchronize(self) -> None:
        """Averages the gradients, unless backward has."""
        if not (reducer := self._tracking()).is_paused:
            reducer.synchronize()
