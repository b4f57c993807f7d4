"""Finds an address of rank 0's at which the other ranks can reach it. Nothing here sends data."""

import contextlib
import fcntl
import ipaddress
import os
import pathlib
import socket
from collections.abc import Iterator, Sequence

from ..._native import Error, Status

_SIOCGIFADDR = 0x8915
# Reserved for documentation, so only a default route covers them.
_ELSEWHERE = ("192.0.2.1", "2001:db8::1")


def host_identity() -> str:
    """Equal for processes that share a loopback interface."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/net"))
    return " ".join(parts)


def resolve(host: str | None) -> str | None:
    """An address of host's that means the same on other machines."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        for *_, place in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
            address = ipaddress.ip_address(place[0])
            scoped = address.version == 6 and address.is_link_local
            if not (address.is_loopback or address.is_unspecified or scoped):
                return str(address)
    return None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _source_towards(address: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return resolve(probe.getsockname()[0])
    return None


def _of_interface(name: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
        return resolve(socket.inet_ntoa(answer[20:24]))
    return None


def _candidates(store_host: str | None, store_for_others: Sequence[str]) -> Iterator[str | None]:
    yield os.environ.get("DMLC_NODE_HOST")
    yield _of_interface(os.environ.get("DMLC_INTERFACE", ""))
    store = resolve(store_host)
    source = _source_towards(store) if store else None
    if source != store:
        yield source
    # The store is on this machine, so the others have already shown how they get here.
    yield from store_for_others
    yield source
    # In a container, the name may belong to another network namespace.
    if (named := resolve(socket.gethostname())) and _source_towards(named) == named:
        yield named
    yield from map(_source_towards, _ELSEWHERE)
    yield from (_of_interface(name) for _, name in socket.if_nameindex())


def reachable(store_host: str | None, store_for_others: Sequence[str]) -> str:
    """store_for_others has the store's address as the ranks of other machines resolve it."""
    for address in filter(None, _candidates(store_host, store_for_others)):
        return address
    raise Error(
        "the job spans machines, but rank 0 has only loopback addresses; set DMLC_NODE_HOST to "
        "one that the others can reach",
        Status.CONFIG,
    )


@contextlib.contextmanager
def reserve_port(host: str) -> Iterator[str]:
    """Gives "host:port". Since the holder doesn't listen, the scheduler can bind beside it."""
    with socket.socket(_family(host)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host if host == "127.0.0.1" else "", 0))
        port = holder.getsockname()[1]
        yield f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
