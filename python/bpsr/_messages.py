"""Arrays sent from one rank to another, in row-major order."""

from typing import Any

from ._arrays import Input, Output, address, element_type, readable, writable
from ._call import Call, blocking, choose_group, giving_peer, integer
from ._job import Group, Handle
from ._native import ANY_SOURCE


def _checked_tag(tag: int) -> int:
    return integer(tag, "tag", -(2**63), 2**63 - 1)


def send_async(
    x: Any,
    destination: int,
    tag: int = 0,
    *,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[None]:
    """Finishes only once destination has called receive with the same tag and name."""
    call = Call(choose_group(group), name, priority, timeout)
    # Without these two the call matches no other, so there is no count to use up.
    peer, tag = call.member(destination, "destination"), _checked_tag(tag)
    with call.checking("send", peer, tag):
        source = Input(readable(x))
        kind, parts = element_type(source.run.dtype)
    arguments = (address(source.run), source.run.size * parts, kind, peer, tag)
    return call.submit("send", *arguments, reads=source)


def receive_async(
    out: Any,
    source: int | None = None,
    tag: int = 0,
    *,
    name: str | None = None,
    priority: int = 0,
    group: Group | None = None,
    timeout: float | None = None,
) -> Handle[int]:
    """Fills out from source, or from any rank if that is None, and gives the sender's rank."""
    call = Call(choose_group(group), name, priority, timeout)
    peer, tag = ANY_SOURCE if source is None else call.member(source, "source"), _checked_tag(tag)
    with call.checking("receive", peer, tag):
        view = writable(out)
        output = Output(view, view.shape, view.dtype)
        kind, parts = element_type(view.dtype)
    arguments = (address(output.run), view.size * parts, kind, peer, tag)
    return giving_peer(call.submit("receive", *arguments, writes=output))


send = blocking(send_async)
receive = blocking(receive_async)
