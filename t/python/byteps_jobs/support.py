"""What the checks share. Every rank can compute every rank's data, and so its own reference."""

import contextlib
import copy
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import byteps.torch as bps
import torch
from bpsr import Group
from torch import Tensor, nn

RANK, SIZE = bps.rank(), bps.size()
RANKS = range(SIZE)


def values(key: object, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype)
    return torch.randint(-30 if dtype.is_signed else 0, 30, shape, generator=generator, dtype=dtype)


def everyones(key: object, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.stack([values((key, rank), *shape, dtype=dtype) for rank in RANKS])


def close(actual: Any, expected: Any, tolerance: float = 1e-5) -> None:
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def same(actual: Any, expected: Any) -> None:
    close(actual, expected, 0)


@contextlib.contextmanager
def raises(kind: type[Exception], pattern: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


@contextlib.contextmanager
def gradient_calls() -> Iterator[list[dict[str, Any]]]:
    """The options of the calls that are marked as gradients."""
    calls, submit = [], Group.submit

    def record(*arguments: Any, **options: Any) -> Any:
        if options.get("gradient"):
            calls.append(options)
        return submit(*arguments, **options)

    with mock.patch.object(Group, "submit", record):
        yield calls


def network(seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def loss_of(model: Callable[[Tensor], Tensor], step: object, ranks: Sequence[int]) -> Tensor:
    """The mean loss over those ranks' batches, taken as one."""
    inputs = torch.cat([values(("input", step, rank), 5, 6) for rank in ranks])
    targets = torch.cat([values(("target", step, rank), 5, 3) for rank in ranks])
    return (model(inputs) - targets).square().mean()


def backward(loss: Tensor) -> None:
    torch.autograd.backward(loss)


def train(model: Any, optimizer: Any, ranks: Sequence[int], steps: int = 4) -> None:
    for step in range(steps):
        optimizer.zero_grad()
        backward(loss_of(model, step, ranks))
        optimizer.step()


def weights(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def agree(model: nn.Module, reference: nn.Module, tolerance: float = 1e-5) -> None:
    """All ranks have the same bits, and those are near the reference."""
    for other in bps.allgather_object(weights(model)):
        same(weights(model), other)
    close(weights(model), weights(reference), tolerance)


def against_one_process(
    loop: Callable[[Any, Any, Sequence[int]], None] = train,
    model: nn.Module | None = None,
    make: Callable[[Any], torch.optim.Optimizer] = sgd,
    tolerance: float = 1e-5,
    **options: Any,
) -> None:
    """Runs a loop on this rank's data, and again with a plain optimizer on all ranks' data."""
    model = network() if model is None else model
    reference = copy.deepcopy(model)
    loop(model, bps.DistributedOptimizer(make(model), model.named_parameters(), **options), [RANK])
    loop(reference, make(reference), RANKS)
    agree(model, reference, tolerance)


class Branches(nn.Module):
    """One layer that all ranks use, one that a single rank does, and one that none does."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.always, self.sometimes, self.never = (nn.Linear(6, 3) for _ in range(3))

    def loss(self, step: int, ranks: Sequence[int]) -> Tensor:
        losses = [loss_of(self.always, step, [rank]) for rank in ranks]
        if step in ranks and step != 2:
            losses.append(loss_of(self.sometimes, step, [step]))
        return torch.stack(losses).sum() / len(ranks)
