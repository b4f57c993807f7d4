"""The command line of tools/benchmark."""

import argparse
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab import curves, plot, prepare, report, sweeps
from lab.interrupts import unwind_on_stop_signals
from lab.job import PROGRAMS
from lab.lab import LabError, bits_per_second
from lab.processes import JobError
from lab.scenario import GLOO, IPERF3, OPEN_MPI, Outcome, Scenario, Setup
from lab.scenarios.asynchronous import ASYNCHRONOUS_SCENARIOS
from lab.scenarios.behaviour import BEHAVIOUR_SCENARIOS
from lab.scenarios.compression import CODEC_SCENARIOS, CODEC_TRAINING_SCENARIOS
from lab.scenarios.costs import COST_SCENARIOS
from lab.scenarios.diloco import DILOCO_SCENARIOS
from lab.scenarios.elastic import ELASTIC_SCENARIOS
from lab.scenarios.frameworks import FRAMEWORK_SCENARIOS
from lab.scenarios.pool import POOL_SCENARIOS
from lab.scenarios.races import EXTRA_RACES, RACES
from lab.scenarios.sizes import SIZE_SCENARIOS, TORCH_SCENARIOS
from lab.scenarios.spares import SPARE_SCENARIOS
from lab.scenarios.training import TRAINING_MODULES, TRAINING_SCENARIOS
from lab.work import parse_bytes

BACK_ENDS = ("uring", "libevent")
PEERS = {"gloo": GLOO, "mpi": OPEN_MPI, "iperf3": IPERF3}
LAB_PACKAGES = ("iproute2", "procps")
PEER_PACKAGES = {GLOO: (), OPEN_MPI: ("gcc", "openmpi-bin", "libopenmpi-dev"), IPERF3: ("iperf3",)}
USUAL = RACES | SIZE_SCENARIOS | COST_SCENARIOS | BEHAVIOUR_SCENARIOS | SPARE_SCENARIOS
TRAINING = TRAINING_SCENARIOS | ASYNCHRONOUS_SCENARIOS | CODEC_TRAINING_SCENARIOS
TRAINING |= ELASTIC_SCENARIOS | DILOCO_SCENARIOS | POOL_SCENARIOS | TORCH_SCENARIOS
ON_REQUEST = EXTRA_RACES | CODEC_SCENARIOS | FRAMEWORK_SCENARIOS | TRAINING
MENU = USUAL | ON_REQUEST
LEAST_SIZE = 16
EXIT_MISSED, EXIT_UNUSABLE, EXIT_INTERRUPTED = 1, 2, 130
DESCRIPTION = """\
Runs bpsr and its peers in turn on the same lab, checks every result, and holds each figure to its
target. n+k is n worker machines and k servers. Scenarios that are not on loopback run in network
namespaces, which need root. On Debian and Ubuntu it first installs the packages that are missing.
NAME=value sets a variable for bpsr's processes, and not for the peers'.
Exits with 1 if a job fails or a target is missed, and with 2 if it can't run."""
EXAMPLES = """\
examples:
  tools/benchmark --plot times.svg --save times.json
  tools/benchmark 4+2 local-4 --io uring --no-peers -n 3 BPSR_CORES=2"""


def _listing(scenarios: Mapping[str, Scenario]) -> str:
    return "".join(f"\n  {name:<16}{scenario.summary}" for name, scenario in scenarios.items())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/benchmark",
        description=DESCRIPTION,
        epilog=f"scenarios that run by default:{_listing(USUAL)}\n\n"
        f"scenarios that run only if named:{_listing(ON_REQUEST)}\n\n{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="SCENARIO|NAME=value", help="what to run, and settings")
    add("--build", type=Path, metavar="DIR", help="taken as it is (build/release, after a make)")
    add("--baseline", type=Path, metavar="DIR", help="another build, for local-2 and local-4")
    add(
        "--python",
        metavar="PROGRAM",
        help="one with torch, and for training with bpsr and torchvision (build/venv-frameworks)",
    )
    add("--io", action="append", choices=BACK_ENDS, help="a back end (both)")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--peer", action="append", choices=PEERS, help="one to compare with (all)")
    which("--no-peers", action="store_true", help="measure bpsr alone")
    add("--search", action="store_true", help="try all the peers' settings, and keep the fastest")
    add("-n", "--iterations", type=int, metavar="N", help="timed iterations (by scenario)")
    add("-w", "--warm-up", type=int, metavar="N", help="untimed ones before them (mostly 1)")
    add("--rate", help="of each shaped link, such as 2gbit (by scenario)")
    add("--size", help="of the tensor, or of all tensors together, such as 16M (by scenario)")
    add("--late-size", default="2.5G", metavar="SIZE", help="of the late scenarios' tensor (2.5G)")
    add("--late-delay", type=float, default=5, metavar="SECONDS", help="of the late worker (5)")
    add("--idle-time", type=float, default=5, metavar="SECONDS", help="to watch an idle job (5)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each job (300)")
    add("--json", action="store_true", help="print one JSON document in place of the table")
    add("--save", type=Path, metavar="FILE", help="write that document to a file")
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the times as SVG; or those by size, or diloco's losses, if they ran alone",
    )
    return parser


def _read_values(arguments: argparse.Namespace) -> None:
    """Raises ValueError with a complaint."""
    arguments.settings = dict(word.split("=", 1) for word in arguments.words if "=" in word)
    arguments.scenarios = [word for word in arguments.words if "=" not in word] or list(USUAL)
    arguments.peers = [] if arguments.no_peers else [PEERS[p] for p in arguments.peer or PEERS]
    for name in arguments.scenarios:
        if name not in MENU:
            raise ValueError(f"there is no scenario {name!r}; choose from {', '.join(MENU)}")
    if "BPSR_IO" in arguments.settings:
        raise ValueError("BPSR_IO is set for each run; choose a back end with --io")
    if not arguments.idle_time > 0:
        raise ValueError("--idle-time leaves nothing to measure; give more than 0 seconds")
    if arguments.iterations is not None and arguments.iterations < 1:
        raise ValueError("there is nothing to time; give 1 or more --iterations")
    if arguments.warm_up is not None and arguments.warm_up < 0:
        raise ValueError("--warm-up is negative; give 0 or more")
    if arguments.rate is not None:
        bits_per_second(arguments.rate)
    arguments.late_size = parse_bytes(arguments.late_size)
    if arguments.size is not None:
        arguments.size = parse_bytes(arguments.size)
        if arguments.size < LEAST_SIZE:
            raise ValueError(f"--size leaves nothing to measure; give {LEAST_SIZE} bytes or more")
    for flag, build in (("--build", arguments.build), ("--baseline", arguments.baseline)):
        for program in PROGRAMS.values():
            if build and not os.access(build / program, os.X_OK):
                raise ValueError(f"{build} has no {program}; build it there, or drop {flag}")
    for path in filter(None, (arguments.save, arguments.plot)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"{path} can't be written; name a file in a folder that exists")


def _prepare(arguments: argparse.Namespace) -> None:
    scenarios = [MENU[name] for name in arguments.scenarios]
    peers = {peer for scenario in scenarios for peer in scenario.peers if peer in arguments.peers}
    packages = [package for scenario in scenarios for package in scenario.packages]
    packages += [package for peer in peers for package in PEER_PACKAGES[peer]]
    prepare.need_packages([*LAB_PACKAGES, *packages])
    if arguments.build is None:
        prepare.need_default_build()
    trains = TRAINING.keys() & arguments.scenarios
    if trains or GLOO in peers:
        if arguments.python is None:
            prepare.need_frameworks()
        prepare.require_modules(_python(arguments), TRAINING_MODULES if trains else ["torch"])


def _python(arguments: argparse.Namespace) -> str:
    return str(arguments.python or prepare.FRAMEWORKS_PYTHON)


def _setup(arguments: argparse.Namespace, scenario: Scenario, io: str) -> Setup:
    return Setup(
        build=(arguments.build or prepare.DEFAULT_BUILD).resolve(),
        baseline=arguments.baseline and arguments.baseline.resolve(),
        python=_python(arguments),
        settings={**arguments.settings, "BPSR_IO": io},
        peers=[peer for peer in scenario.peers if peer in arguments.peers],
        search=arguments.search,
        rate=scenario.rate and (arguments.rate or scenario.rate),
        size=arguments.size or scenario.size,
        iterations=arguments.iterations or scenario.iterations,
        warm_up=scenario.warm_up if arguments.warm_up is None else arguments.warm_up,
        late_size=arguments.late_size,
        late_seconds=arguments.late_delay,
        idle_seconds=arguments.idle_time,
        timeout_seconds=arguments.timeout,
    )


def _run_scenario(arguments: argparse.Namespace, name: str, io: str) -> dict[str, Any]:
    """Prints the scenario's part of the table, and returns its part of the JSON document."""
    scenario = MENU[name]
    setup = _setup(arguments, scenario, io)
    try:
        outcome = scenario.run(setup)
    except JobError as failure:
        outcome = Outcome([], error=str(failure))
    if outcome.error is not None:
        print(f"benchmark: {name} on {io}: {outcome.error}", file=sys.stderr)
    # A summary quotes the scenario's own size and rate.
    changed = [f"{setup.size} bytes"] * (setup.size != scenario.size)
    changed += [f"{setup.rate}"] * (setup.rate != scenario.rate)
    summary = f"{name}, with {' and '.join(changed)}" if changed else scenario.summary
    run = report.describe_run(name, summary, setup, outcome)
    if not arguments.json:
        report.print_run(run, arguments.search)
    return run


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.json:
        report.print_head()
    runs = [
        _run_scenario(arguments, name, io)
        for name in arguments.scenarios
        for io in arguments.io or BACK_ENDS
    ]
    return {
        "holds": all(run["holds"] for run in runs),
        "machine": report.describe_machine(),
        "settings": arguments.settings,
        "runs": runs,
    }


def main() -> int:
    """Returns the exit status."""
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    try:
        _read_values(arguments)
    except ValueError as error:
        parser.error(str(error))
    unwind_on_stop_signals()
    try:
        _prepare(arguments)
        document = _measure(arguments)
    except (LabError, prepare.SetupError) as error:
        print(f"benchmark: {error}", file=sys.stderr)
        return EXIT_UNUSABLE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    text = json.dumps(document, indent=1)
    if arguments.json:
        print(text)
    if arguments.save:
        arguments.save.write_text(text + "\n")
    if arguments.plot:
        arguments.plot.write_text(
            curves.draw(document) or sweeps.draw(document) or plot.draw(document)
        )
    return 0 if document["holds"] else EXIT_MISSED
