"""Completes a wheel that auditwheel has repaired: finish_wheel.py WHEEL CONDA-ENVIRONMENT FOLDER"""

import json
import re
import sys
import zipfile
from pathlib import Path

from bpsr_build import write_wheel

SCRIPT = Path(__file__).with_name("script.py")


def licences(library: str, environment: Path) -> dict[str, bytes]:
    """The licence texts and the origin of a bundled library, from the package that it came in."""
    unhashed = "lib/" + re.sub(r"-[0-9a-f]{8}(?=\.)", "", library)
    for record in sorted(environment.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if unhashed not in package["files"]:
            continue
        info = Path(package["extracted_package_dir"], "info")
        texts = [path for path in sorted(info.glob("licenses/**/*")) if path.is_file()]
        if not texts:
            break
        home = json.loads((info / "about.json").read_text())["home"]
        origin = (
            f"{package['name']} {package['version']}, conda-forge's build {package['build']}\n"
            f"Licence: {package['license']}\nSource: {home}\n"
        )
        files = {str(path.relative_to(info / "licenses")): path.read_bytes() for path in texts}
        files["ORIGIN"] = origin.encode()
        return {f"{package['name']}/{name}": data for name, data in files.items()}
    sys.exit(f"{library} has no licence in {environment}; remove that folder to have it made again")


def finish(repaired: Path, environment: Path, folder: Path) -> None:
    plain, executable = {}, {}
    info = "-".join(repaired.name.split("-")[:2]) + ".dist-info"
    with zipfile.ZipFile(repaired) as wheel:
        for entry in wheel.infolist():
            name, (place, _, base) = entry.filename, entry.filename.rpartition("/")
            # auditwheel keeps a second copy of each program, behind a script that changes its
            # signals and its locale.
            if entry.is_dir() or place == "bpsr.scripts" or name == f"{info}/RECORD":
                continue
            if place.endswith(".data/scripts"):
                executable[name] = SCRIPT.read_text().replace("@NAME@", base).encode()
            elif place in ("bpsr/_built", "bpsr.libs"):
                executable[name] = wheel.read(entry)
            else:
                plain[name] = wheel.read(entry)
            if place == "bpsr.libs":
                for file, text in licences(base, environment).items():
                    plain[f"{info}/licenses/{file}"] = text
    write_wheel(folder / repaired.name, plain, executable)


if __name__ == "__main__":
    finish(*map(Path, sys.argv[1:]))
