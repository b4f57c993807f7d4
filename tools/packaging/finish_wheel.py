"""Completes a repaired and unpacked wheel: finish_wheel.py FOLDER CONDA-ENVIRONMENT"""

import json
import re
import shutil
import sys
from pathlib import Path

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


def finish(top: Path, environment: Path) -> None:
    # auditwheel keeps a second copy of each program, behind a script that changes its signals and
    # its locale.
    shutil.rmtree(top / "bpsr.scripts")
    for script in top.glob("*.data/scripts/*"):
        script.write_text(SCRIPT.read_text().replace("@NAME@", script.name))
        script.chmod(0o755)
    (info,) = top.glob("*.dist-info")
    for library in (top / "bpsr.libs").iterdir():
        for name, text in licences(library.name, environment).items():
            path = info / "licenses" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)


if __name__ == "__main__":
    finish(*map(Path, sys.argv[1:]))
