"""The command line and the report of tools/benchmark."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from lab.interrupts import unwind_on_stop_signals
from lab.job import PROGRAMS, JobError
from lab.lab import LabError, bits_per_second
from lab.scenarios import SCENARIOS, Figure, Outcome, Setup

BACK_ENDS = ("uring", "libevent")
DEFAULT_BUILD = Path(__file__).resolve().parents[2] / "build" / "release"
EXIT_MISSED, EXIT_UNUSABLE, EXIT_INTERRUPTED = 1, 2, 130
ROW = "{:<12}{:<10}{:<29}{:>11}  {:<12}{:<7}{}"
DESCRIPTION = """\
Runs the real programs, checks every sum, and holds each figure to its target.
Scenarios that are not on loopback run in network namespaces, which need root and iproute2.
Exits with 1 if a job fails or a target is missed, and with 2 if it can't run."""


def _parser() -> argparse.ArgumentParser:
    menu = "".join(f"\n  {name:<13}{scenario.summary}" for name, scenario in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        prog="tools/benchmark",
        description=DESCRIPTION,
        epilog=f"scenarios:{menu}\n\nexample: tools/benchmark 4+2 --io uring -n 3 BPSR_CORES=2",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="SCENARIO|NAME=value", help="what to run (all), and settings")
    add("--build", type=Path, default=DEFAULT_BUILD, metavar="DIR", help="(build/release)")
    add("--io", action="append", choices=BACK_ENDS, help="a back end (both)")
    add("-n", "--iterations", type=int, default=7, metavar="N", help="timed iterations (7)")
    add("-w", "--warm-up", type=int, default=1, metavar="N", help="untimed ones before them (1)")
    add("--rate", default="1gbit", help="of each link (1gbit)")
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
        if name not in SCENARIOS:
            parser.error(f"there is no scenario {name!r}; choose from {', '.join(SCENARIOS)}")
    if "BPSR_IO" in arguments.settings:
        parser.error("BPSR_IO is set for each run; choose a back end with --io")
    if not arguments.idle_time > 0:
        parser.error("--idle-time leaves nothing to measure; give more than 0 seconds")
    try:
        bits_per_second(arguments.rate)
    except ValueError as error:
        parser.error(str(error))
    for program in PROGRAMS.values():
        if not os.access(arguments.build / program, os.X_OK):
            parser.error(f"{arguments.build} has no {program}; build it there, or give --build")
    return arguments


def _setup(arguments: argparse.Namespace, io: str) -> Setup:
    return Setup(
        build=arguments.build.resolve(),
        settings={**arguments.settings, "BPSR_IO": io},
        rate=arguments.rate,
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
    try:
        outcome = SCENARIOS[name].run(_setup(arguments, io))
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
        context = {"rate": arguments.rate, "settings": arguments.settings}
        print(json.dumps({"holds": holds, **context, "runs": runs}, indent=1))
    return 0 if holds else EXIT_MISSED
