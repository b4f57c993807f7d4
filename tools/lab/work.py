"""What bpsr and its peers are asked to do, where, and the least time that it can take."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lab.lab import Lab, bits_per_second

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ELEMENT_BYTES = 4
TCP_PAYLOAD_SHARE = 1448 / 1514
BLOCK_OPERATIONS = ("all-gather", "reduce-scatter", "all-to-all")


def parse_bytes(text: str) -> int:
    """Reads a size as bpsr-bench does, such as 4096, 256K or 2.5G. Raises ValueError."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)", text.upper())
    if match is None:
        raise ValueError(f"{text!r} is not a size; give one such as 4096, 256K or 2.5G")
    return int(float(match[1]) * {"": 1, "K": KIB, "M": MIB, "G": GIB}[match[2]])


def show_bytes(size: int) -> str:
    unit, name = next(each for each in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= each[0])
    return f"{size / unit:g} {name}"


@dataclass(frozen=True)
class Cluster:
    """Worker machines and servers, and their links. With no rate those are unshaped."""

    machines: int
    servers: int = 0
    ranks_each: int = 1
    rate: str | None = None
    round_trip_ms: float = 0
    loss_percent: float | None = None
    cards: int = 1
    """In each machine, each with that rate."""
    congestion: str | None = None
    """The only algorithm that connections may have."""

    @property
    def ranks(self) -> int:
        return self.machines * self.ranks_each

    @contextmanager
    def lab(self) -> Iterator[Lab]:
        hosts = self.machines + self.servers
        with Lab(hosts, self.rate, self.round_trip_ms, self.loss_percent, self.cards) as lab:
            if self.congestion is not None:
                lab.lock_congestion(self.congestion)
            yield lab


@dataclass(frozen=True)
class Work:
    """One iteration, on float32. Operations have bpsr-bench's names, and push-pulls are sums."""

    counts: tuple[int, ...]
    """The elements of each tensor. With blocks, those of all the ranks' together."""
    operation: str = "push-pull"
    series: bool = False
    """Whether each tensor waits for the one before, and the time is their mean."""

    @property
    def bytes(self) -> int:
        return sum(self.counts) * ELEMENT_BYTES

    def write_counts(self, folder: Path) -> Path:
        """A list that bpsr-bench and the peers' ranks can read."""
        path = folder / "counts"
        path.write_text("".join(f"{count}\n" for count in self.counts))
        return path


def limit_seconds(cluster: Cluster, work: Work) -> float | None:
    """The time that keeps every link equally busy, or None if the links set no limit."""
    if cluster.rate is None:
        return None
    n, k = cluster.machines, min(cluster.servers, cluster.machines)
    once = work.bytes / (cluster.cards * bits_per_second(cluster.rate) / 8 * TCP_PAYLOAD_SHARE)
    if work.operation == "broadcast":
        return once
    if work.operation in BLOCK_OPERATIONS:
        return once * (n - 1) / n
    return once * 2 * n * (n - 1) / (n * n + k * n - 2 * k)
