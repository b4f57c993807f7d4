"""Draws validation losses by step, from the JSON document of tools/benchmark, as SVG."""

import math
from collections.abc import Mapping
from typing import Any

from lab.plot import picture, text

COLOURS = ("#e69f00", "#0072b2")
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 340, 50, 610, 50, 300
LOSS_TICK, TICKS = 0.1, 8


def draw(document: Mapping[str, Any]) -> str | None:
    """A line for each method and seed. None if no run has curves."""
    found = (run["bench"].get("curves") for run in document["runs"])
    if (curves := next(filter(None, found), None)) is None:
        return None
    points = [point for seeds in curves.values() for curve in seeds for point in curve]
    last: int = max(point["step"] for point in points)
    least: float = math.floor(min(point["loss"] for point in points) / LOSS_TICK) * LOSS_TICK

    def x(step: float) -> float:
        return LEFT + (RIGHT - LEFT) * step / last

    def y(loss: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (loss - least) / (TICKS * LOSS_TICK)

    title = "Validation loss by step, in nats a byte, with a line for each seed"
    parts = [text(LEFT, 26, title, ' font-size="15" font-weight="bold"')]
    for tick in range(TICKS + 1):
        loss, step = least + tick * LOSS_TICK, last * tick / TICKS
        parts += [
            f'<path d="M{LEFT} {y(loss):.1f}H{RIGHT}" stroke="#ddd"/>',
            text(LEFT - 6, y(loss) + 4, f"{loss:.1f}", ' text-anchor="end"'),
            text(x(step), BOTTOM + 18, f"{step:,.0f}", ' text-anchor="middle"'),
        ]
    for row, (colour, (method, seeds)) in enumerate(zip(COLOURS, curves.items(), strict=True)):
        style = f' text-anchor="end" font-size="13" font-weight="bold" fill="{colour}"'
        parts.append(text(RIGHT, TOP + 20 + 18 * row, method, style))
        for curve in seeds:
            shown = (point for point in curve if y(point["loss"]) >= TOP)
            line = " ".join(f"{x(point['step']):.0f},{y(point['loss']):.1f}" for point in shown)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
    return picture(WIDTH, HEIGHT, parts)
