"""Builds the library and the programs for bpsr_build, in a copy of the sources."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = "libbpsr.so"

_TOP_FILES = (
    *(".clang-format", ".clang-tidy", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "README.md"),
    *("SECURITY.md", "Makefile.am", "configure.ac", "pyproject.toml"),
)
_FOLDERS = (".ci", "docs", "examples", "man", "python", "src", "t", "tools")
_MADE = re.compile(r"(^|/)(\.[^/]+|__pycache__|_built)(/|$)|\.(o|lo|la|log|trs)$|~$")
_TOOLS = {
    "make": "make",
    "autoreconf": "autoconf",
    "automake": "automake",
    "libtoolize": "libtool",
    "pkg-config": "pkg-config",
}


def _is_compiled(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def sources() -> Iterator[str]:
    """The tree, less what builds have left. Not git ls-files: a tarball has no repository."""
    yield from _TOP_FILES
    for folder in _FOLDERS:
        for path in sorted((ROOT / folder).rglob("*")):
            name = path.relative_to(ROOT / folder).as_posix()
            if path.is_file() and not _MADE.search(name) and not _is_compiled(path):
                yield f"{folder}/{name}"


def _succeeds(*command: str, text: str = "") -> bool:
    try:
        return subprocess.run(command, input=text.encode(), capture_output=True).returncode == 0
    except OSError:
        return False


def _missing_packages() -> list[str]:
    """All at once, where autoreconf and configure would each stop at their own."""
    missing = [package for tool, package in _TOOLS.items() if shutil.which(tool) is None]
    compiler = shlex.split(os.environ.get("CC") or shutil.which("gcc") or "cc")
    if not _succeeds(*compiler, "-E", "-", text="#include <stdio.h>\n"):
        missing += ["gcc", "libc6-dev"]
    needs = r"BPSR_NEED\(\[\w+\], \[(.+?)\], \[(.+?)\]\)"
    for module, package in re.findall(needs, (ROOT / "configure.ac").read_text("utf-8")):
        if not _succeeds(os.environ.get("PKG_CONFIG", "pkg-config"), "--exists", module):
            missing.append(package)
    return missing


def _sites() -> str:
    """Where NVIDIA's wheels may be. pip hides the first two from a build's sys.path."""
    return ":".join([sysconfig.get_path("purelib"), site.getusersitepackages(), *sys.path])


def _run(tree: Path, *command: str) -> None:
    # Debugging information would make the wheel several times its size.
    environment = {"CFLAGS": "-O2", "CUDA_SITES": _sites(), **os.environ}
    if subprocess.run(command, cwd=tree, env=environment, stdin=subprocess.DEVNULL).returncode:
        sys.exit(f"bpsr: {command[0]} failed; the lines above say why")


def compile_native(configure_options: list[str]) -> dict[str, bytes]:
    """The library and each program, by name. The checkout is only read."""
    if sys.platform != "linux":
        sys.exit("bpsr runs on Linux only")
    if missing := _missing_packages():
        sys.exit(
            f"bpsr can't be built yet; on Debian or Ubuntu: apt-get install {' '.join(missing)}"
        )
    with tempfile.TemporaryDirectory(prefix="bpsr-build-") as folder:
        tree, stage = Path(folder, "tree"), Path(folder, "stage")
        for name in sources():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, tree / name)
        (tree / "build-aux/m4").mkdir(parents=True)
        _run(tree, "autoreconf", "--install")
        _run(
            tree,
            *("./configure", "--quiet", "--disable-static", "--disable-dependency-tracking"),
            *(f"--prefix={stage}", f"--libdir={stage}/lib", *configure_options),
        )
        _run(tree, "make", f"-j{len(os.sched_getaffinity(0))}", "install-exec", "DESTDIR=")
        installed = [stage / "lib" / LIBRARY, *sorted((stage / "bin").iterdir())]
        return {path.name: path.read_bytes() for path in installed}
