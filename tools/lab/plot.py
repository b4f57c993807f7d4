"""Draws the times of bpsr and its peers, from the JSON document of tools/benchmark, as SVG."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

from lab.scenario import GLOO, NO_CIPHER, OPEN_MPI, show_seconds

# Okabe and Ito's, which stay apart for colour-blind readers.
COLOURS = {
    "bpsr, uring": "#0072b2",
    "bpsr, libevent": "#56b4e9",
    NO_CIPHER: "#009e73",
    GLOO: "#e69f00",
    OPEN_MPI: "#999999",
}
COLUMNS, MARGIN, HEAD_HEIGHT = 2, 20, 72
PANEL_WIDTH, TITLE_HEIGHT, PANEL_GAP = 430, 19, 13
LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, BAR_PITCH = 88, 220, 11, 14


@dataclass
class Panel:
    """One scenario's bars: the median seconds, by label."""

    title: str
    limit_seconds: float | None
    bars: dict[str, float] = field(default_factory=dict)


def _panels(document: Mapping[str, Any]) -> list[Panel]:
    panels: dict[str, Panel] = {}
    for run in document["runs"]:
        for library, timing in run["timings"].items():
            panel = panels.setdefault(run["scenario"], Panel(run["summary"], run["limit_seconds"]))
            label = f"bpsr, {run['io']}" if library == "bpsr" else library
            # Without the cipher there is one bar, the slower back end's.
            panel.bars[label] = max(timing["median_seconds"], panel.bars.get(label, 0))
    return list(panels.values())


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}"{style}>{escape(words, quote=False)}</text>'


def picture(width: int, height: int, parts: Iterable[str]) -> str:
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        'font-size="11" fill="#222">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>", ""])


def _draw_panel(panel: Panel, left: float, top: float) -> Iterator[str]:
    yield text(left, top + 12, panel.title, ' font-size="12" font-weight="bold"')
    labels, limit = [label for label in COLOURS if label in panel.bars], panel.limit_seconds
    scale = BAR_WIDTH / max(*panel.bars.values(), limit or 0)
    x, top = left + LABEL_WIDTH, top + TITLE_HEIGHT
    for row, label in enumerate(labels):
        y, seconds = top + row * BAR_PITCH, panel.bars[label]
        yield text(x - 6, y + 9.5, label, ' text-anchor="end"')
        yield (
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{seconds * scale:.1f}" height="{BAR_HEIGHT}" '
            f'fill="{COLOURS[label]}"/>'
        )
        share = f" ({100 * limit / seconds:.0f}%)" if limit else ""
        yield text(x + max(seconds, limit or 0) * scale + 5, y + 9.5, show_seconds(seconds) + share)
    if limit:
        line = f"M{x + limit * scale:.1f} {top - 2:.1f}v{len(labels) * BAR_PITCH + 1}"
        yield f'<path d="{line}" stroke="#000" stroke-dasharray="3 2"/>'


def draw(document: Mapping[str, Any]) -> str:
    """One panel for each scenario that compares libraries, each on its own scale."""
    panels, machine = _panels(document), document["machine"]
    most_bars = max((len(panel.bars) for panel in panels), default=0)
    pitch = TITLE_HEIGHT + most_bars * BAR_PITCH + PANEL_GAP
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = HEAD_HEIGHT + -(-len(panels) // COLUMNS) * pitch + MARGIN - PANEL_GAP
    legend = "The dashed line is the limit that the links set, and percentages are shares of it."
    setting = (
        f"n+k is n worker machines and k servers, as network namespaces on {machine['cores']} "
        f"cores of {machine['processor']}. Gloo and Open MPI use no servers."
    )
    parts = [
        text(MARGIN, 26, "Median time: shorter is better", ' font-size="15" font-weight="bold"'),
        text(MARGIN, 43, legend),
        text(MARGIN, 57, setting),
    ]
    for index, panel in enumerate(panels):
        row, column = divmod(index, COLUMNS)
        parts += _draw_panel(panel, MARGIN + column * PANEL_WIDTH, HEAD_HEIGHT + row * pitch)
    return picture(width, height, parts)
