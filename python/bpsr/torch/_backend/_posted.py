"""Sends and receives in flight, whose clocks start only when something waits for them.

A call that has to come after one does wait for it, and would otherwise never time out.
"""

from collections.abc import Sequence
from typing import Any

from ..._job import Handle
from ..._overlap import Buffer

_messages: dict[Handle[Any], tuple[Buffer, bool]] = {}


def add(handle: Handle[Any], memory: Buffer, *, is_written: bool) -> None:
    _messages[handle] = memory, is_written
    handle.add_done_callback(_messages.pop)


def start_clocks(reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
    """Of those that a call with these buffers comes after."""
    for handle, (memory, is_written) in _messages.copy().items():
        used = [*reads, *writes] if is_written else writes
        regions = (region for buffer in used for region in buffer.regions)
        if any(region.overlaps(own) for region in regions for own in memory.regions):
            handle.start_clock()
