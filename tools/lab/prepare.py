"""Installs and builds what a run lacks, with the functions that tools/check uses."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_BUILD = ROOT / "build" / "release"
FRAMEWORKS_PYTHON = ROOT / "build" / "venv-frameworks" / "bin" / "python"


class SetupError(Exception):
    """Something that the run needs can't be had. The text gives the cause and the remedy."""


def _call(script: str, *arguments: str) -> None:
    prelude = 'set -euo pipefail; root=$1; shift; source "$root/tools/setup.sh"'
    command = ["bash", "-c", f"{prelude}; {script}", "benchmark", str(ROOT), *arguments]
    # Standard output is the report's.
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
        raise SetupError("the set-up failed; mend what it says above")


def need_packages(packages: Iterable[str]) -> None:
    """Takes Debian's names."""
    _call('need_packages "$@"', *packages)


def need_default_build() -> None:
    """Brings DEFAULT_BUILD up to date."""
    _call(
        'need_packages "${BUILD_PACKAGES[@]}" libcmocka-dev; '
        'configure_build release "${RELEASE_OPTIONS[@]}"; make_in release --silent'
    )


def need_frameworks() -> None:
    """Gives FRAMEWORKS_PYTHON its PyTorch."""
    _call(
        "need_packages python3 python3-venv; need_venv venv-frameworks tools/setup-frameworks.txt"
    )


def require_modules(python: str, modules: Sequence[str]) -> None:
    """Raises SetupError unless python has them."""
    code = (
        "import sys, importlib.util as u; "
        "print(*(name for name in sys.argv[1:] if not u.find_spec(name)))"
    )
    remedy = "name another with --python"
    try:
        command = [python, "-c", code, *modules]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetupError(f"{python} can't be run: {error}; {remedy}") from None
    if missing := done.stdout.split():
        raise SetupError(f"{python} lacks {', '.join(missing)}; install that, or {remedy}")
