"""Sends and receives in flight, whose clocks start only when something waits for them.

A call that has to come after one does wait for it, and would otherwise never time out.
"""

from collections.abc import Sequence
from typing import Any

from ..._job import Handle
from ..._overlap import Buffer
from ..._regions import Region

messages: dict[Handle[Any], tuple[Region, bool]] = {}


def add(handle: Handle[Any], region: Region, *, is_written: bool) -> None:
    messages[handle] = region, is_written
    handle.add_done_callback(messages.pop)


def start_clocks(reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
    """Of those that a call with these buffers comes after."""
    if not messages:
        return
    posted = messages.copy().items()
    for buffers, is_writer in ((reads, False), (writes, True)):
        for region in (region for buffer in buffers for region in buffer.regions):
            start, end = region.start, region.end
            for handle, (own, is_written) in posted:
                may_conflict = (is_writer or is_written) and own.start < end and start < own.end
                if may_conflict and region.overlaps(own):
                    handle.start_clock()
