"""Each way of installing gives working packages and programs, and leaves the checkout clean."""

import base64
import csv
import email
import hashlib
import shutil
import signal
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import bpsr
import pytest
from processes import run as run_process
from processes import wait_until

SOURCE = Path(__file__).resolve().parents[2]
BACKEND = SOURCE / "build/backend"
BUILT = Path(bpsr.__file__).parent / "_built"
PROGRAMS = sorted(page.stem for page in (SOURCE / "man").glob("*.1"))
VARIABLES = {"PYTHONPATH": None, "PYTHONDONTWRITEBYTECODE": 1}
CONFIGURE = ["--config-settings", "configure=--with-a='b c' --with-d"]
SUM = """
import sys, bpsr, numpy
bpsr.init()
assert bpsr.push_pull(numpy.arange(3) + bpsr.rank(), average=False).tolist() == [1, 3, 5]
assert bpsr.__file__.startswith(sys.argv[1]), bpsr.__file__
assert "torch" not in sys.modules
"""
# The installed package was built from the same files, so its build stands in for the compiler's.
REUSE = f"""
def _run(tree, *command):
    assert tree.resolve().parts[: len(ROOT.parts)] != ROOT.parts and str(ROOT) not in str(command)
    assert (tree / "src/bpsr.h").exists()
    assert command[0] != "./configure" or command[-2:] == ("--with-a=b c", "--with-d")
    for built in Path({str(BUILT)!r}).iterdir() if command[0] == "make" else ():
        folder = tree.with_name("stage") / ("lib" if built.name == LIBRARY else "bin")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(built, folder)
"""


def run(*command, status=0, cwd="/", **variables):
    return run_process(*command, status=status, seconds=None, cwd=cwd, env=VARIABLES | variables)


def hook(tree, name, folder, **options):
    """Calls the backend as a front end would."""
    (archive,) = BACKEND.glob("*.whl")
    shutil.unpack_archive(archive, backend := folder / "backend", "zip")
    code = f"import pdm.backend; pdm.backend.{name}({str(folder)!r})"
    return run(sys.executable, "-c", code, cwd=tree, PYTHONPATH=str(backend), **options)


def pip(*arguments, python=sys.executable):
    offline = ["--no-deps", "--no-index", "--find-links", BACKEND]
    run(sys.executable, "-m", "pip", "--python", python, *arguments, *offline)


def make_sdist(folder):
    hook(SOURCE, "build_sdist", folder)
    (path,) = folder.glob("*.tar.gz")
    return path


def unpack_sdist(folder):
    name = make_sdist(folder).name
    run("tar", "-xf", name, cwd=folder)
    return folder / name.removesuffix(".tar.gz")


def files(tree):
    return {str(path.relative_to(tree)) for path in tree.rglob("*") if path.is_file()}


def install(venv, *what):
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip("install", *what, python=venv / "bin/python")
    # NumPy is borrowed, by a file that is read after the new package's own.
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "zz-borrowed.pth").write_text(sysconfig.get_path("platlib"))
    return venv / "bin"


def check_a_job(bin, home):
    path = f"{bin}:/usr/bin:/bin"
    run("bpsr-run", "-n", "2", "-s", "1", "python", "-c", SUM, home, PATH=path)


def git(tree, *words):
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words, cwd=tree)


@pytest.fixture(scope="module")
def editable(tmp_path_factory):
    """Of a git clone of the sdist. Gives that, its files before, and the venv's."""
    folder = tmp_path_factory.mktemp("editable")
    origin, tree = unpack_sdist(folder), folder / "a checkout"
    with (origin / "python/bpsr_build.py").open("a") as module:
        module.write(REUSE)
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        git(origin, *words)
    git(folder, "clone", origin, tree)
    before = files(tree)
    return tree, before, install(folder / "venv", *CONFIGURE, "--editable", tree)


@pytest.fixture(scope="module")
def wheel(editable, tmp_path_factory):
    """From a git URL."""
    folder = tmp_path_factory.mktemp("wheel")
    git(folder, "clone", editable[0], tree := folder / "tree")
    pip("wheel", *CONFIGURE, "--wheel-dir", folder, f"git+file://{tree}")
    shutil.rmtree(tree)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def bin(wheel):
    return install(wheel.parent / "venv", wheel)


def test_the_wheel_serves_every_python_and_records_its_files(wheel):
    assert "-py3-none-linux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    assert {"bpsr/py.typed", "byteps/py.typed", "bpsr/_built/libbpsr.so"} <= set(contents)
    info = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    manual = info.replace(".dist-info", ".data/data/share/man")
    assert contents[f"{manual}/man3/bpsr_size.3"] == b".so man3/bpsr_rank.3\n"
    assert contents[f"{manual}/man3/bpsr_rank.3"] == (SOURCE / "man/bpsr_rank.3").read_bytes()
    for name, digest, size in csv.reader(contents.pop(f"{info}/RECORD").decode().splitlines()):
        if digest:
            data = contents.pop(name)
            assert int(size) == len(data)
            assert base64.urlsafe_b64decode(digest[7:] + "=") == hashlib.sha256(data).digest()
    assert not contents


def test_frameworks_are_extras_and_torch_can_find_the_backend(bin):
    (info,) = bin.parent.glob("lib/python*/site-packages/bpsr-*.dist-info")
    metadata = email.message_from_bytes((info / "METADATA").read_bytes())
    needed = [each for each in metadata.get_all("Requires-Dist") if "extra" not in each]
    assert [each.split(">")[0] for each in needed] == ["numpy", "ml_dtypes"]
    assert "torch" in metadata.get_all("Provides-Extra")
    code = """
import importlib.metadata as metadata, bpsr, byteps
assert metadata.version("bpsr") == bpsr.__version__
print(metadata.entry_points(group="torch.distributed.backends")["bpsr"].value)
"""
    assert run(bin / "python", "-c", code).stdout == "bpsr.torch:register\n"


def test_a_job_runs_with_the_checkout_gone(bin):
    check_a_job(bin, bin.parent)


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_keep_their_names_and_statuses(bin, program):
    assert run(bin / program, "--version").stdout.startswith(program)
    run(bin / program, "--no-such-flag", status=2)


def test_the_launcher_passes_on_statuses_and_signals(bin, processes):
    run(bin / "bpsr-run", "-n", "1", "sh", "-c", "exit 7", status=7)
    command = [bin / "bpsr-run", "-n", "1", "sh", "-c", "echo up; exec sleep 60"]
    launcher = processes.spawn(*command)
    wait_until(lambda: "up" in launcher.printed(), "the rank")
    launcher.process.terminate()
    assert launcher.finish(None, 30).returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)


def test_an_editable_install_adds_only_the_built_folder(editable):
    tree, before, bin = editable
    added = {f"python/bpsr/_built/{name}" for name in (*PROGRAMS, "libbpsr.so")}
    assert files(tree) ^ before == added
    check_a_job(bin, tree)


def test_the_sdist_holds_sources_only(tmp_path):
    with tarfile.open(make_sdist(tmp_path)) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"PKG-INFO", "configure.ac", "t/python/conftest.py", "docs/python.md"} <= names
    assert {"CHANGELOG.md", "CONTRIBUTING.md"} <= names
    assert [name for name in names if "_built" in name or name.endswith((".o", ".pyc"))] == []


def test_the_sdist_holds_all_that_a_wheel_is_built_from(tmp_path):
    """A build sees nothing but a copy of these files. The backend puts the version in one."""
    code = """
import bpsr_build as build, hashlib
for name in sorted(set(build.sources()) - {"pyproject.toml"}):
    print(name, hashlib.sha256((build.ROOT / name).read_bytes()).hexdigest())
"""
    ours, theirs = (
        run(sys.executable, "-c", code, PYTHONPATH=str(tree / "python")).stdout.splitlines()
        for tree in (SOURCE, unpack_sdist(tmp_path))
    )
    assert ours == theirs and any(line.startswith("src/bpsr.h ") for line in ours)


@pytest.mark.parametrize(
    "variable, packages",
    [
        ("PKG_CONFIG_LIBDIR", "liburing-dev libevent-dev libxxhash-dev libssl-dev"),
        ("PATH", "make autoconf automake libtool pkg-config gcc libc6-dev liburing-dev"),
    ],
)
def test_missing_build_dependencies_give_one_line(tmp_path, variable, packages):
    hidden = {variable: str(tmp_path), "PKG_CONFIG_PATH": "", "CC": ""}
    (line,) = hook(SOURCE, "build_wheel", tmp_path, status=1, **hidden).stderr.splitlines()
    assert f"apt-get install {packages}" in line
