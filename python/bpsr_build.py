"""Hooks for pdm-backend. They build the library and the programs with autotools, in a copy of the
sources. Nothing is written to the checkout, but for what an editable install needs there."""

from __future__ import annotations

import atexit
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
from typing import TYPE_CHECKING

# make dist asks for sources(), and has no backend.
if TYPE_CHECKING:
    from pdm.backend.hooks import Context

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = "libbpsr.so"

_TOP_FILES = (
    *(".clang-format", ".clang-tidy", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "README"),
    *("README.md", "SECURITY.md", "Makefile.am", "configure.ac", "pyproject.toml"),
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


def _compile(configure_options: list[str], built: Path) -> None:
    """Puts the library and the programs in built."""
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
        # New files, since a running process may have the old ones mapped.
        shutil.rmtree(built, ignore_errors=True)
        built.mkdir(parents=True)
        for path in (stage / "lib" / LIBRARY, *(stage / "bin").iterdir()):
            shutil.copy(path, built)


def _copy_manual(top: Path) -> None:
    """A wheel holds no links, so .so stands in for them."""
    for page in (ROOT / "man").glob("*.[1-9]"):
        section = top / f"man{page.suffix[1]}"
        section.mkdir(parents=True, exist_ok=True)
        head = page.read_text("utf-8").partition("\n.Nd")[0]
        for name in re.findall(r"^\.Nm (\S+)", head, re.MULTILINE):
            (section / f"{name}{page.suffix}").write_text(f".so {section.name}/{page.name}\n")
        shutil.copyfile(page, section / page.name)


def _configure_options(given: str | list[str]) -> list[str]:
    """From pip's --config-settings configure='--with-cuda ...', which may be repeated."""
    lines = [given] if isinstance(given, str) else given
    return [word for line in lines for word in shlex.split(line)]


def pdm_build_initialize(context: Context) -> None:
    context.build_dir = Path(tempfile.mkdtemp(prefix="bpsr-wheel-"))
    atexit.register(shutil.rmtree, context.build_dir, ignore_errors=True)
    # The library is loaded by ctypes, so it is tied to the platform but to no Python.
    context.config_settings.setdefault("--python-tag", "py3")
    context.config_settings.setdefault("--py-limited-api", "none")
    context.config_settings.setdefault("--plat-name", sysconfig.get_platform())


def pdm_build_update_files(context: Context, files: dict[str, Path]) -> None:
    """A wheel also gets all that this leaves in build_dir."""
    if context.target == "sdist":
        files.clear()
        files.update({name: ROOT / name for name in sources()})
        return
    # Inside the package, so that it finds its own programs wherever pip has put their copies.
    built = (ROOT / "python" if context.target == "editable" else context.build_dir) / "bpsr/_built"
    _compile(_configure_options(context.config_settings.get("configure", [])), built)
    data = context.build_dir / f"bpsr-{context.config.metadata['version']}.data"
    # The programs themselves. Console scripts would pass on Python's ignored signals and locale,
    # and would load NumPy to start a server.
    shutil.copytree(built, data / "scripts", ignore=shutil.ignore_patterns(LIBRARY))
    # man looks beside each folder of PATH.
    _copy_manual(data / "data/share/man")
