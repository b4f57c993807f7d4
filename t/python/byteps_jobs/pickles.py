"""What bpsr's own transfers of state load, and what they refuse to build."""

import collections
import dataclasses
import datetime
import fractions
import io
import pathlib

import bpsr
import byteps.torch as bps
import numpy as np
import torch
from support import RANK, network, raises, same

built: list[str] = []


def _build() -> "Marker":
    built.append("a marker")
    return Marker()


class Marker:
    def __reduce__(self):
        return _build, ()

    def __deepcopy__(self, _memo):
        return self


class InsideAStorage:
    """As torch pickles one, with bytes that it unpickles in turn."""

    def __reduce__(self):
        torch.save(Marker(), file := io.BytesIO())
        return torch.storage._load_from_bytes, (file.getvalue(),)

    def __deepcopy__(self, _memo):
        return self


@dataclasses.dataclass
class Best:
    loss: float


class Lazy:
    """As in a package that imports its names on first use."""


_hidden = {"Lazy": Lazy}
del Lazy


def __getattr__(name):
    if name not in _hidden:
        raise AttributeError(name)
    return _hidden[name]


def plain_data():
    return [
        {1, 2j, frozenset("a"), b"b", range(3), fractions.Fraction(1, 3), pathlib.Path("x")},
        collections.defaultdict(list, {datetime.date(2000, 1, 2): collections.deque([1], 3)}),
        collections.Counter("aab"),
        (np.float32(1.5), np.dtype("i2"), torch.float16, torch.device("cpu"), torch.Size([2])),
    ]


def arrays():
    dense = torch.arange(6.0).view(2, 3)
    return {
        "dense": dense.t().bfloat16(),
        "sparse": dense.to_sparse(),
        "parameter": torch.nn.Parameter(dense),
        "numpy": [np.arange(4), np.arange(12.0).reshape(3, 4)[:, ::2]],
    }


def through_optimizer(held, own=None):
    optimizer = torch.optim.SGD(network().parameters(), lr=1)
    first = optimizer.param_groups[0]["params"][0]
    if RANK == 0 or own is not None:
        optimizer.state[first] = {"value": held if RANK == 0 else own, "more": torch.ones(3)}
    bps.broadcast_optimizer_state(optimizer, 0)
    return optimizer.state[first]["value"]


def through_state(kind):
    def transfer(held, own=None):
        state = kind(value=None)
        state.value = held if RANK == 0 else own
        state.sync()
        return state.value

    return transfer


WAYS = through_optimizer, *map(through_state, (bps.elastic.TorchState, bps.elastic.ObjectState))


def check_a_rank_with_no_state_gets_tensors_and_plain_data() -> None:
    for transfer in WAYS:
        assert transfer(plain_data()) == plain_data()
        same(transfer(arrays()), arrays())


def check_a_class_that_the_receiver_lacks_is_never_built() -> None:
    for transfer in WAYS:
        for held, cause in [
            ([torch.ones(2), Marker()], "rank 0's state holds 'pickles._build'"),
            (np.array([Marker()]), "add_safe_globals|kinds="),
            (InsideAStorage(), "_load_from_bytes"),
        ]:
            if RANK == 0:
                transfer(held)
            else:
                with raises(bpsr.Error, cause):
                    transfer(held, Best(1))
            assert not built
    assert bps.allreduce(torch.ones(1)) == 1


def check_a_class_that_the_receiver_has_is_built() -> None:
    for transfer in WAYS:
        assert transfer(Best(2), Best(1)) == Best(2)
        assert transfer({"deep": Best(2)}, [Best]) == {"deep": Best(2)}
        assert isinstance(transfer(_hidden["Lazy"](), _hidden["Lazy"]()), _hidden["Lazy"])
        assert transfer(np.add, np.add) is np.add
        drawn = transfer(np.random.default_rng(5), np.random.default_rng(6)).random()
        assert drawn == np.random.default_rng(5).random()
        with torch.serialization.safe_globals([Best]):
            assert transfer(Best(3)) == Best(3)


def check_the_users_own_calls_build_anything() -> None:
    assert isinstance(bps.broadcast_object(Marker() if RANK == 0 else None), Marker)
    assert all(isinstance(each, Marker) for each in bps.allgather_object(Marker()))
    built.clear()
