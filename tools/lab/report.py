"""The JSON document of tools/benchmark, and the table that is printed from it."""

import dataclasses
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab.scenario import Outcome, Setup, show_seconds

ROW = "{:<15}{:<10}{:<30}{:>11}  {:<12}{:<7}{}"


def describe_machine() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    congestion = Path("/proc/sys/net/ipv4/tcp_congestion_control")
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "congestion": congestion.read_text().strip() if congestion.exists() else None,
    }


def describe_run(name: str, summary: str, setup: Setup, outcome: Outcome) -> dict[str, Any]:
    """An item of the document's runs: one scenario on one back end."""
    return {
        "scenario": name,
        "summary": summary,
        "io": setup.settings["BPSR_IO"],
        "rate": setup.rate,
        "size": setup.size,
        "holds": outcome.error is None and all(figure.holds for figure in outcome.figures),
        **dataclasses.asdict(outcome),
        "figures": [{**dataclasses.asdict(f), "holds": f.holds} for f in outcome.figures],
    }


def _print_row(*cells: str) -> None:
    print(ROW.format(*cells).rstrip(), flush=True)


def print_head() -> None:
    _print_row("scenario", "io", "measure", "figure", "target", "holds", "detail")


def print_run(run: Mapping[str, Any], search: bool) -> None:
    for figure in run["figures"]:
        unit, target, verdict = figure["unit"], "", ""
        if figure["target"] is not None:
            target = f"{figure['comparison']} {figure['target']:.3g} {unit}"
            verdict = "yes" if figure["holds"] else "NO"
        value = f"{figure['value']:.{3 if figure['value'] < 2 else 2}f} {unit}"
        cells = figure["measure"], value, target, verdict, figure["detail"]
        _print_row(run["scenario"], run["io"], *cells)
    for peer, timing in run["timings"].items():
        if search:
            for settings, seconds in timing["tried"].items():
                _print_row("", "", f"  {peer} tried", show_seconds(seconds), "", "", settings)
    if run["error"] is not None:
        _print_row(run["scenario"], run["io"], "the job failed", "", "", "NO", "")
