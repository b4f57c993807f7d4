"""What every scenario of tools/benchmark is given, and what it gives back."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lab.job import Plan
from lab.work import MIB

GLOO, OPEN_MPI, IPERF3 = "Gloo", "Open MPI", "iperf3"
NO_CIPHER, BASELINE, BARE_LOOP = "bpsr, no cipher", "the baseline", "a bare loop"
IDLE_BACKEND = "an idle backend"
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<=": operator.le,
    "<": operator.lt,
}


@dataclass(frozen=True)
class Setup:
    """What the user chose, and the scenario's defaults for the rest. Sizes are in bytes."""

    build: Path
    baseline: Path | None
    """Another build of bpsr, for the scenarios that compare with one."""
    python: str
    settings: Mapping[str, str]
    peers: Sequence[str]
    search: bool
    rate: str | None
    size: int
    iterations: int
    warm_up: int
    late_size: int
    late_seconds: float
    idle_seconds: float
    timeout_seconds: float

    @property
    def rounds(self) -> tuple[str, str]:
        """The flags that every kind of rank takes."""
        return f"--iterations={self.iterations}", f"--warm-up={self.warm_up}"

    def plan(self, workers: int, servers: int, *flags: str, **settings: str) -> Plan:
        """A job with the user's settings, and these on top."""
        merged = {**self.settings, **settings}
        return Plan(self.build, workers, servers, flags, merged, self.timeout_seconds)


@dataclass(frozen=True)
class Figure:
    """A measurement, and its target if it has one."""

    measure: str
    value: float
    comparison: str
    target: float | None
    unit: str
    detail: str = ""

    @property
    def holds(self) -> bool:
        return self.target is None or COMPARISONS[self.comparison](self.value, self.target)


@dataclass(frozen=True)
class Timing:
    """One library's times for one piece of work."""

    median_seconds: float
    seconds: Sequence[float]
    version: str
    settings: str = ""
    tried: Mapping[str, float] = field(default_factory=dict)
    """The median of each of a peer's settings that were measured."""


@dataclass(frozen=True)
class Outcome:
    """A scenario's figures, with the document that worker 0 printed."""

    figures: list[Figure]
    bench: dict[str, Any] = field(default_factory=dict)
    timings: Mapping[str, Timing] = field(default_factory=dict)
    """By library, where the scenario compares them."""
    limit_seconds: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Scenario:
    """An entry of the command's menu, with its defaults. With no rate, --rate has no effect."""

    summary: str
    run: Callable[[Setup], Outcome]
    rate: str | None = "1gbit"
    size: int = 64 * MIB
    iterations: int = 5
    warm_up: int = 1
    peers: Sequence[str] = ()
    packages: Sequence[str] = ()
    """Debian's, beyond those of the lab and the peers."""


def show_seconds(seconds: float) -> str:
    """Three digits, in the unit that suits."""
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    value, unit = (seconds * 1e3, "ms") if seconds >= 0.9995e-3 else (seconds * 1e6, "us")
    return f"{value:#.3g}".rstrip(".") + f" {unit}"
