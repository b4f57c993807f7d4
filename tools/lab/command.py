"""The command line and the report of tools/benchmark."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab.interrupts import unwind_on_stop_signals
from lab.job import PROGRAMS, JobError
from lab.lab import LabError, bits_per_second
from lab.scenarios import SCENARIOS, Figure, Outcome, Scenario, Setup
from lab.training import TRAINING_SCENARIOS, why_unusable

BACK_ENDS = ("uring", "libevent")
MENU = SCENARIOS | TRAINING_SCENARIOS
BUILDS = Path(__file__).resolve().parents[2] / "build"
DEFAULT_BUILD = BUILDS / "release"
CHECK_PYTHON = BUILDS / "venv-frameworks" / "bin" / "python"
EXIT_MISSED, EXIT_UNUSABLE, EXIT_INTERRUPTED = 1, 2, 130
ROW = "{:<15}{:<10}{:<29}{:>11}  {:<12}{:<7}{}"
DESCRIPTION = """\
Runs the real programs, checks every sum, and holds each figure to its target.
Scenarios that are not on loopback run in network namespaces, which need root and iproute2.
Exits with 1 if a job fails or a target is missed, and with 2 if it can't run."""


def _listing(scenarios: Mapping[str, Scenario]) -> str:
    return "".join(f"\n  {name:<15}{scenario.summary}" for name, scenario in scenarios.items())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/benchmark",
        description=DESCRIPTION,
        epilog=f"scenarios that run by default:{_listing(SCENARIOS)}\n\n"
        f"scenarios that need PyTorch, and run only if named:{_listing(TRAINING_SCENARIOS)}\n\n"
        "example: tools/benchmark 4+2 --io uring -n 3 BPSR_CORES=2",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="SCENARIO|NAME=value", help="what to run, and settings")
    add("--build", type=Path, default=DEFAULT_BUILD, metavar="DIR", help="(build/release)")
    add(
        "--python",
        default=str(CHECK_PYTHON) if CHECK_PYTHON.exists() else sys.executable,
        metavar="PROGRAM",
        help="one that has bpsr, torch and torchvision (build/venv-frameworks, else this one)",
    )
    add("--io", action="append", choices=BACK_ENDS, help="a back end (both)")
    add("-n", "--iterations", type=int, default=7, metavar="N", help="timed iterations (7)")
    add("-w", "--warm-up", type=int, default=1, metavar="N", help="untimed ones before them (1)")
    add("--rate", help="of each link (1gbit; with PyTorch, 500mbit)")
    add("--size", default="64M", help="of the tensor, or of all tensors together (64M)")
    add("--late-size", default="2.5G", metavar="SIZE", help="of the late scenarios' tensor (2.5G)")
    add("--late-delay", type=float, default=5, metavar="SECONDS", help="of the late worker (5)")
    add("--idle-time", type=float, default=5, metavar="SECONDS", help="to watch an idle job (5)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each job (300)")
    add("--json", action="store_true", help="print one JSON document in place of the table")
    return parser


def _parse_arguments() -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    arguments.settings = dict(word.split("=", 1) for word in arguments.words if "=" in word)
    arguments.scenarios = [word for word in arguments.words if "=" not in word] or list(SCENARIOS)
    for name in arguments.scenarios:
        if name not in MENU:
            parser.error(f"there is no scenario {name!r}; choose from {', '.join(MENU)}")
    if "BPSR_IO" in arguments.settings:
        parser.error("BPSR_IO is set for each run; choose a back end with --io")
    if not arguments.idle_time > 0:
        parser.error("--idle-time leaves nothing to measure; give more than 0 seconds")
    try:
        if arguments.rate is not None:
            bits_per_second(arguments.rate)
    except ValueError as error:
        parser.error(str(error))
    for program in PROGRAMS.values():
        if not os.access(arguments.build / program, os.X_OK):
            parser.error(f"{arguments.build} has no {program}; build it there, or give --build")
    if TRAINING_SCENARIOS.keys() & arguments.scenarios:
        if arguments.iterations < 1 or arguments.warm_up < 0:
            parser.error("give 1 or more --iterations, and a --warm-up of 0 or more")
        if reason := why_unusable(arguments.python):
            parser.error(f"{reason}; name another with --python")
    return arguments


def _setup(arguments: argparse.Namespace, scenario: Scenario, io: str) -> Setup:
    return Setup(
        build=arguments.build.resolve(),
        python=arguments.python,
        settings={**arguments.settings, "BPSR_IO": io},
        rate=arguments.rate or scenario.default_rate,
        size=arguments.size,
        iterations=arguments.iterations,
        warm_up=arguments.warm_up,
        late_size=arguments.late_size,
        late_seconds=arguments.late_delay,
        idle_seconds=arguments.idle_time,
        timeout_seconds=arguments.timeout,
    )


def _print_row(*cells: str) -> None:
    print(ROW.format(*cells).rstrip(), flush=True)


def _print_figure(name: str, io: str, figure: Figure) -> None:
    value = f"{figure.value:.2f} {figure.unit}"
    target = f"{figure.comparison} {figure.target:g} {figure.unit}"
    verdict = "yes" if figure.holds else "NO"
    _print_row(name, io, figure.measure, value, target, verdict, figure.detail)


def _run_scenario(arguments: argparse.Namespace, name: str, io: str) -> dict[str, Any]:
    """Prints the scenario's part of the table, and returns its part of the JSON document."""
    error = None
    setup = _setup(arguments, MENU[name], io)
    try:
        outcome = MENU[name].run(setup)
    except JobError as failure:
        outcome, error = Outcome([]), str(failure)
        print(f"benchmark: {name} on {io}: {error}", file=sys.stderr)
    if not arguments.json:
        for figure in outcome.figures:
            _print_figure(name, io, figure)
        if error is not None:
            _print_row(name, io, "the job failed", "", "", "NO", "")
    return {
        "scenario": name,
        "io": io,
        "rate": setup.rate,
        "holds": error is None and all(figure.holds for figure in outcome.figures),
        "error": error,
        "figures": [{**dataclasses.asdict(f), "holds": f.holds} for f in outcome.figures],
        "bench": outcome.bench,
    }


def main() -> int:
    """Returns the exit status."""
    arguments = _parse_arguments()
    unwind_on_stop_signals()
    if not arguments.json:
        _print_row("scenario", "io", "measure", "figure", "target", "holds", "detail")
    try:
        runs = [
            _run_scenario(arguments, name, io)
            for name in arguments.scenarios
            for io in arguments.io or BACK_ENDS
        ]
    except LabError as error:
        print(f"benchmark: {error}", file=sys.stderr)
        return EXIT_UNUSABLE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    holds = all(run["holds"] for run in runs)
    if arguments.json:
        print(json.dumps({"holds": holds, "settings": arguments.settings, "runs": runs}, indent=1))
    return 0 if holds else EXIT_MISSED
