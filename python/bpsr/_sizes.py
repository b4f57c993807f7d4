"""Lets ranks learn each other's numbers of rows before they move blocks, without anyone waiting."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _overlap
from ._arrays import Array, address, native, region_of, writable
from ._call import Call, then
from ._group import transient_names
from ._job import Handle
from ._native import Error, Status, Type

# The blocks go out when the sizes have come, which is at another point in each rank's order of
# calls. So they go under a name, made unique by a ticket of the group's first rank.
_tickets = itertools.count()


def exchange(
    call: Call,
    array: Array,
    out: Any,
    rows: Sequence[int],
    move: Callable[[Call, list[int]], Handle[Any]],
) -> Handle[Any]:
    """Tells each rank its entry of rows, then calls move with the number that each has told.
    move reads array, and writes out unless that is None."""
    with call.checking("all_to_all"):
        source = _overlap.Deferred([region_of(array)])
        target = _overlap.Deferred([] if out is None else [region_of(writable(out))])
    ticket = next(_tickets)
    row_type = f"{native(array.dtype)} of shape {array.shape[1:]}"
    row_tag = zlib.crc32(row_type.encode())
    told = np.array([(ticket, row_tag, count) for count in rows], np.int64)
    heard = np.empty_like(told)

    def follow(_: None) -> Handle[Any]:
        if (others := np.flatnonzero(heard[:, 1] != row_tag)).size:
            raise Error(
                f"this rank's rows are {row_type}, but rank {others[0]}'s are not; the ranks' "
                "arrays may differ only in their first dimension",
                Status.MISMATCH,
            )
        name = f"{call.name or 'unnamed'} [blocks {heard[0, 0]}]"
        with transient_names():
            later = dataclasses.replace(call, name=name, is_later_stage=True)
            return move(later, heard[:, 2].tolist())

    arguments = (address(told), address(heard), told.shape[1], None, None, Type.INT64)
    sizes = call.submit("all_to_all", *arguments, reads=source, writes=target, keep=(told, heard))
    handle = then(sizes, follow)
    _overlap.hold(handle, [source], [target])
    return handle
