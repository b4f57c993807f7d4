"""A replica's tensors, as this rank holds them."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..._arrays import Array

Split = tuple[tuple[int, str], ...]
"""How a tensor is cut among a replica's ranks: the count and the placement of each cut."""


def _cuts(tensor: Any) -> Iterator[tuple[int, Any]]:
    """Of a DTensor's mesh, the dimensions along which it differs."""
    placements = enumerate(getattr(tensor, "placements", ()))
    return ((at, each) for at, each in placements if not each.is_replicate())


def split_of(tensor: Any) -> Split:
    return tuple((tensor.device_mesh.size(at), str(each)) for at, each in _cuts(tensor))


def shard_of(tensor: Tensor) -> Tensor:
    """This rank's own elements, as real numbers."""
    own: Any = tensor.detach()
    shard: Tensor = own.to_local() if hasattr(own, "to_local") else own
    return torch.view_as_real(shard) if shard.is_complex() else shard


def bytes_of(tensor: Tensor) -> Array:
    """A copy of its shard."""
    flat = torch.empty(shard_of(tensor).numel(), dtype=shard_of(tensor).dtype, device="cpu")
    return flat.copy_(shard_of(tensor).reshape(-1)).view(torch.uint8).numpy()


def checksum(arrays: Iterable[Array]) -> int:
    value = 0
    for array in arrays:
        value = zlib.crc32(array.data, value)
    return value


def _distinct(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Tied weights may be one parameter, or several with one memory."""
    found: dict[object, tuple[str, Tensor]] = {}
    for name, tensor in named:
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no values yet; make DiLoCo once the model has them")
        is_plain = not hasattr(tensor, "to_local") and tensor.numel() > 0
        key = (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_plain else id(tensor)
        found.setdefault(key, (name, tensor))
    return dict(found.values())


class Weights:
    """trained are those that DiLoCo exchanges, by name. The rest is frozen, or a buffer."""

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self.reshard()
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        stepped = (each for group in groups for each in group["params"])
        loose = ((f"the optimizer's parameter {at}", each) for at, each in enumerate(stepped))
        named = [*model.named_parameters(), *loose]
        self.trained = _distinct((name, each) for name, each in named if each.requires_grad)
        everything = _distinct([*self.trained.items(), *named])
        self._frozen = {name: each for name, each in everything.items() if name not in self.trained}
        if not self.trained:
            raise ValueError("the model has no parameter that requires a gradient")
        self._groups = self._process_groups()

    def reshard(self) -> None:
        """After a forward pass alone, FSDP2 may hold whole copies, which a change would miss."""
        for module in self._model.modules():
            if hasattr(module, "_get_fsdp_state"):
                module.reshard()  # type: ignore[operator]

    def rest(self) -> list[Tensor]:
        """Only the buffers that a state_dict has, since caches may differ in shape."""
        buffers = (
            (f"{prefix}.{name}", buffer)
            for prefix, module in self._model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        )
        return [*self._frozen.values(), *_distinct(buffers).values()]

    def check_frozen(self) -> None:
        for name in (name for name, each in self._frozen.items() if each.grad is not None):
            if self._frozen[name].requires_grad:
                raise RuntimeError(
                    f"{name} was frozen when DiLoCo was made, and now learns on this replica "
                    "alone; call finish(), unfreeze it, and make a new DiLoCo"
                )

    def places(self) -> dict[Split, tuple[int, ...]]:
        """Which shard this rank has of the tensors that are split in each way."""
        tensors: list[Any] = [*self.trained.values(), *self.rest()]
        found: dict[Split, tuple[int, ...]] = {}
        for each in tensors:
            place = tuple(each.device_mesh.get_coordinate()[at] for at, _ in _cuts(each))
            if found.setdefault(split_of(each), place) != place:
                raise ValueError("the model is sharded over two meshes of one size; use one mesh")
        return found

    def _process_groups(self) -> list[Any]:
        """Those of DDP, or one for each dimension of the widest mesh."""
        for module in self._model.modules():
            if isinstance(module, DistributedDataParallel):
                return [module.process_group]
        tensors: list[Any] = list(self.trained.values())
        meshes = [each.device_mesh for each in tensors if hasattr(each, "device_mesh")]
        return list(max(meshes, key=lambda mesh: mesh.size()).get_all_groups()) if meshes else []

    def replica(self) -> tuple[int, int]:
        """How many ranks it has, and in torch's numbers one that is low for rank 0's replica."""
        ranks = [dist.get_process_group_ranks(group) for group in self._groups]
        return math.prod(map(len, ranks)), min(map(min, ranks), default=0)

    def vote(self, is_for: bool) -> bool:
        """Whether any of the replica's ranks is. All of them call it."""
        if not self._groups:
            return is_for
        votes = torch.tensor([int(is_for)], device=next(iter(self.trained.values())).device)
        for group in self._groups:
            dist.all_reduce(votes, dist.ReduceOp.MAX, group)
        return bool(votes)

    def signature(self) -> int:
        """Of the shapes and types, which are the same on every rank."""
        kinds = [
            [(tuple(each.shape), each.dtype, split_of(each)) for each in tensors]
            for tensors in (self.trained.values(), self.rest())
        ]
        return zlib.crc32(repr(kinds).encode())
