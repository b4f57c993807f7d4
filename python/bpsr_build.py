"""The PEP 517 and PEP 660 backend: bpsr's metadata, and the archives that pip installs."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import re
import shlex
import stat
import sysconfig
import tarfile
import zipfile
from pathlib import Path
from typing import Any

from bpsr_compile import LIBRARY, ROOT, compile_native, sources

_PACKAGES = ("bpsr", "byteps")
_BUILT = "bpsr/_built"
_REQUIREMENTS = ("numpy>=1.23", "ml_dtypes")
_EXTRAS = {
    "torch": ("torch",),
    "lightning": ("torch", "lightning"),
    "transformers": ("torch", "accelerate", "transformers"),
    "tensorflow": ("tensorflow",),
    "keras": ("keras>=3", "tensorflow"),
    "jax": ("jax",),
    "mxnet": ("mxnet==1.9.1", "numpy<1.24"),
}
_ENTRY_POINTS = "[torch.distributed.backends]\nbpsr = bpsr.torch:register\n"
# The library is loaded by ctypes, so it is tied to the platform but to no Python.
_TAG = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
_VERSION = re.findall(r"AC_INIT\(\[bpsr\], \[(.+?)\]", (ROOT / "configure.ac").read_text("utf-8"))[
    0
]
_STEM = f"bpsr-{_VERSION}"
_DIST_INFO = f"{_STEM}.dist-info"

_Files = dict[str, bytes]
_Settings = dict[str, Any]


def _metadata() -> bytes:
    lines = [
        "Metadata-Version: 2.1",
        "Name: bpsr",
        f"Version: {_VERSION}",
        "Summary: Sums gradients for distributed training",
        "License: Apache-2.0",
        "Classifier: Operating System :: POSIX :: Linux",
        "Classifier: Typing :: Typed",
        "Requires-Python: >=3.10",
        "Description-Content-Type: text/markdown",
        *(f"Requires-Dist: {requirement}" for requirement in _REQUIREMENTS),
    ]
    for extra, requirements in _EXTRAS.items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f'Requires-Dist: {each}; extra == "{extra}"' for each in requirements]
    return "\n".join([*lines, "", ""]).encode() + (ROOT / "README.md").read_bytes()


def _dist_info() -> _Files:
    wheel = f"Wheel-Version: 1.0\nGenerator: bpsr_build\nRoot-Is-Purelib: false\nTag: {_TAG}\n"
    return {
        f"{_DIST_INFO}/METADATA": _metadata(),
        f"{_DIST_INFO}/WHEEL": wheel.encode(),
        f"{_DIST_INFO}/entry_points.txt": _ENTRY_POINTS.encode(),
        f"{_DIST_INFO}/LICENSE": (ROOT / "LICENSE").read_bytes(),
    }


def _modules() -> _Files:
    top = ROOT / "python"
    return {
        path.relative_to(top).as_posix(): path.read_bytes()
        for package in _PACKAGES
        for path in sorted((top / package).rglob("*"))
        if path.suffix in (".py", ".pyi", ".typed")
    }


def _on_path(native: _Files) -> _Files:
    """The programs themselves. Console scripts would pass on Python's ignored signals and locale,
    and would load NumPy to start a server."""
    return {
        f"{_STEM}.data/scripts/{name}": data for name, data in native.items() if name != LIBRARY
    }


def _manual() -> _Files:
    """man looks beside each folder of PATH. A wheel holds no links, so .so stands in for them."""
    files = {}
    for page in sorted((ROOT / "man").glob("*.[1-9]")):
        section, text = f"man{page.suffix[1]}", page.read_bytes()
        folder = f"{_STEM}.data/data/share/man/{section}"
        for name in re.findall(r"^\.Nm (\S+)", text.decode().partition("\n.Nd")[0], re.MULTILINE):
            files[f"{folder}/{name}{page.suffix}"] = f".so {section}/{page.name}\n".encode()
        files[f"{folder}/{page.name}"] = text
    return files


def _configure_options(config_settings: _Settings | None) -> list[str]:
    """From pip's --config-settings configure='--with-cuda ...', which may be repeated."""
    given = (config_settings or {}).get("configure", [])
    lines = [given] if isinstance(given, str) else given
    return [word for line in lines for word in shlex.split(line)]


def _record(files: _Files) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        writer.writerow((name, f"sha256={digest}", len(data)))
    writer.writerow((f"{_DIST_INFO}/RECORD", "", ""))
    return text.getvalue().encode()


def write_wheel(path: Path, plain: _Files, executable: _Files) -> None:
    """Archives the files, and adds their RECORD."""
    files = executable | plain
    files[f"{_DIST_INFO}/RECORD"] = _record(files)
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | (0o755 if name in executable else 0o644)) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _write_local_wheel(folder: str, plain: _Files, executable: _Files) -> str:
    path = Path(folder, f"{_STEM}-{_TAG}.whl")
    write_wheel(path, plain | _dist_info(), executable)
    return path.name


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    Path(metadata_directory, _DIST_INFO).mkdir(parents=True, exist_ok=True)
    for name, data in _dist_info().items():
        Path(metadata_directory, name).write_bytes(data)
    return _DIST_INFO


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: _Settings | None = None,
    metadata_directory: object = None,
) -> str:
    native = compile_native(_configure_options(config_settings))
    # Inside the package too, so that it can find its own programs wherever pip has put the others.
    inside = {f"{_BUILT}/{name}": data for name, data in native.items()}
    return _write_local_wheel(wheel_directory, _modules() | _manual(), inside | _on_path(native))


def build_editable(
    wheel_directory: str,
    config_settings: _Settings | None = None,
    metadata_directory: object = None,
) -> str:
    native = compile_native(_configure_options(config_settings))
    built = ROOT / "python" / _BUILT
    built.mkdir(exist_ok=True)
    for name, data in native.items():
        # A new file, since a running process may have the old one mapped.
        (built / name).unlink(missing_ok=True)
        (built / name).write_bytes(data)
        (built / name).chmod(0o755)
    link = {"bpsr.pth": bytes(ROOT / "python") + b"\n"}
    return _write_local_wheel(wheel_directory, link | _manual(), _on_path(native))


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    path = Path(sdist_directory, f"{_STEM}.tar.gz")
    files = [("PKG-INFO", _metadata(), False)] + [
        (name, (ROOT / name).read_bytes(), bool((ROOT / name).stat().st_mode & stat.S_IXUSR))
        for name in sources()
    ]
    changed = int(max((ROOT / name).stat().st_mtime for name in sources()))
    with tarfile.open(path, "w:gz", format=tarfile.PAX_FORMAT) as archive:
        for name, data, is_executable in files:
            entry = tarfile.TarInfo(f"{_STEM}/{name}")
            entry.size, entry.mode = len(data), 0o755 if is_executable else 0o644
            entry.mtime = changed
            archive.addfile(entry, io.BytesIO(data))
    return path.name
