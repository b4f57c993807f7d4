"""Draws time against size, from the JSON document of tools/benchmark, as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lab import plot
from lab.plot import picture, text
from lab.scenario import BARE_LOOP, BASELINE
from lab.work import show_bytes

COLOURS = {**plot.COLOURS, BARE_LOOP: "#000000", BASELINE: "#cc79a7"}
PANEL_WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 450, 380, 60, 425, 80, 340
LEAST_POWER, MOST_POWER = -7, 0
TICKS = ("0.1 µs", "1 µs", "10 µs", "100 µs", "1 ms", "10 ms", "100 ms", "1 s")

Lines = dict[str, Sequence[Sequence[float]]]


def _draw_panel(title: str, lines: Lines, left: float) -> Iterator[str]:
    sizes = [int(size) for size, _ in next(iter(lines.values()))]

    def x(size: float) -> float:
        span = math.log(sizes[-1] / sizes[0]) or 1
        return left + LEFT + (RIGHT - LEFT) * math.log(size / sizes[0]) / span

    def y(power: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (power - LEAST_POWER) / (MOST_POWER - LEAST_POWER)

    yield text(left + LEFT, TOP - 14, title, ' font-size="12" font-weight="bold"')
    for power, label in enumerate(TICKS, LEAST_POWER):
        yield f'<path d="M{left + LEFT} {y(power):.1f}H{left + RIGHT}" stroke="#ddd"/>'
        yield text(left + LEFT - 6, y(power) + 4, label, ' text-anchor="end"')
    for index, size in enumerate(sizes):
        yield text(x(size), BOTTOM + 15 + index % 2 * 12, show_bytes(size), ' text-anchor="middle"')
    for row, label in enumerate(label for label in COLOURS if label in lines):
        points = " ".join(f"{x(size):.1f},{y(math.log10(t)):.1f}" for size, t in lines[label])
        colour = COLOURS[label]
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        yield text(left + LEFT + 6, TOP + 14 + 13 * row, label, f' fill="{colour}"')


def draw(document: Mapping[str, Any]) -> str | None:
    """A panel for each scenario. None unless all of them are across sizes."""
    panels: dict[str, Lines] = {}
    for run in document["runs"]:
        if "seconds_by_size" not in run["bench"]:
            return None
        for library, line in run["bench"]["seconds_by_size"].items():
            label = f"bpsr, {run['io']}" if library == "bpsr" else library
            panels.setdefault(run["summary"], {})[label] = line
    machine = document["machine"]
    parts = [
        text(20, 26, "Time of a sum against its size", ' font-size="15" font-weight="bold"'),
        text(20, 43, f"Lower is better. On {machine['cores']} cores of {machine['processor']}."),
    ]
    for index, (title, lines) in enumerate(panels.items()):
        parts += _draw_panel(title, lines, index * PANEL_WIDTH)
    return picture(len(panels) * PANEL_WIDTH, HEIGHT, parts)
