"""The pickles that bpsr itself sends, from which a rank builds only what it could expect.

That is plain data, arrays and tensors, and the classes that the receiver's own state holds.
"""

import contextlib
import io
import pickle
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._native import Error, Status

_PLAIN = {
    __name__: "_load_storage",
    "builtins": "bool bytearray bytes complex dict Ellipsis float frozenset int list range set "
    "slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "argparse": "Namespace",
    "array": "array _array_reconstructor",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "PosixPath PurePosixPath",
    "pathlib._local": "PosixPath PurePosixPath",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric": "_frombuffer",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "torch": "Size Tensor device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_meta_tensor_no_storage _rebuild_parameter "
    "_rebuild_parameter_with_state _rebuild_qtensor _rebuild_sparse_tensor _rebuild_tensor_v2 "
    "_rebuild_tensor_v3",
    "torch.nn.parameter": "Parameter",
    "torch.serialization": "_get_layout",
    "jax._src.array": "_reconstruct_array",
    "mxnet.ndarray.ndarray": "NDArray",
    "mxnet.ndarray.sparse": "CSRNDArray RowSparseNDArray",
    "tensorflow.python.framework.ops": "convert_to_tensor",
}


def _load_storage(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), weights_only=True)


class Pickler(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, item: object) -> Any:
        """The pickle that torch makes of a storage holds another, which it loads without limits."""
        if (torch := sys.modules.get("torch")) is None or not torch.is_storage(item):
            return NotImplemented
        torch.save(item, file := io.BytesIO())
        return _load_storage, (file.getvalue(),)


def dump(state: object) -> bytes:
    Pickler(file := io.BytesIO()).dump(state)
    return file.getvalue()


def _imported(module: str, name: str) -> object:
    """None if there is no such thing yet. It runs no import and no property."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found.__func__ if isinstance(found, staticmethod) else found


def _is_trusted_by_torch(item: object) -> bool:
    if (torch := sys.modules.get("torch")) is None:
        return False
    allowed = (e[0] if isinstance(e, tuple) else e for e in torch.serialization.get_safe_globals())
    return isinstance(item, torch.dtype | torch.qscheme) or any(item is each for each in allowed)


class _Inventory(Pickler):
    """Notes all that a state's pickle could name. It writes nothing, and reads no array."""

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=lambda _: None))
        self._seen: dict[int, object] = {}
        self._named: dict[tuple[str, str], object] = {}
        torch = sys.modules.get("torch")
        self._tensors = () if torch is None else (torch.Tensor, torch.nn.Parameter)

    def persistent_id(self, item: object) -> object:
        if type(item) in (str, bytes, int, float, tuple, list, dict):
            return None
        if isinstance(item, type | types.FunctionType):
            self._named[item.__module__, item.__qualname__] = item
            return 0
        self._seen[id(item)] = item
        is_array = type(item) is np.ndarray and not item.dtype.hasobject
        is_bare_tensor = type(item) in self._tensors and not vars(item)
        return 0 if is_array or is_bare_tensor else None

    def find(self, module: str, name: str) -> object:
        """None if it has not been seen. Other things than classes and functions have names too."""
        return self._named.get((module, name), self._seen.get(id(_imported(module, name))))


class _UnexpectedError(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: Any, own: Iterable[object], kinds: tuple[type, ...], outside: Sequence[object]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._own, self._kinds, self._outside = iter(own), (np.generic, *kinds), outside
        self._inventory = _Inventory()

    def persistent_load(self, number: int) -> object:
        return self._outside[number]

    def _find_own(self, module: str, name: str) -> object:
        while (item := self._inventory.find(module, name)) is None:
            if (state := next(self._own, self)) is self:
                raise _UnexpectedError(f"{module}.{name}")
            # What comes before a part that can't be pickled still counts.
            with contextlib.suppress(Exception):
                self._inventory.dump(state)
        return item

    def find_class(self, module: str, name: str) -> Any:
        if name in _PLAIN.get(module, "").split():
            return super().find_class(module, name)
        item = _imported(module, name)
        is_of_kind = isinstance(item, type) and issubclass(item, self._kinds)
        return item if is_of_kind or _is_trusted_by_torch(item) else self._find_own(module, name)


def load(
    data: Any,
    sender: int,
    own: Iterable[object] = (),
    remedy: str = "run the same program and release on every rank",
    *,
    kinds: tuple[type, ...] = (),
    outside: Sequence[object] = (),
) -> Any:
    """own gives this rank's states, which are asked for only as they are needed. Subclasses of
    kinds load too, if they have been imported. Persistent ids are places in outside."""
    try:
        return _Unpickler(data, own, kinds, outside).load()
    except _UnexpectedError as error:
        raise Error(
            f"rank {sender}'s state holds {str(error)[:200]!r}, which is neither a tensor, plain "
            f"data nor in this rank's own state, so it is not loaded; {remedy}",
            Status.MISMATCH,
        ) from None
