"""t/gpu/kit's folder, made from this build, as far as it goes without a GPU."""

import os
import pathlib
import re
import shutil

import processes
import pytest

SOURCE = pathlib.Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def kit(build, tmp_path_factory):
    wheels = list((SOURCE / "build/wheel").glob("*.whl"))
    if not wheels or not (build / "t/gpu/trial").exists():
        pytest.skip("needs the wheel and the doubles, which tools/check bindings builds")
    folder = tmp_path_factory.mktemp("kit") / "kit"
    processes.run(SOURCE / "t/gpu/kit", folder, build, *wheels)
    return folder


def rehearse(kit, python, *parts, status, **variables):
    """Gives each part's outcome in the table."""
    command = [kit / "run", "--doubles", *parts]
    variables["PYTHON"] = str(python)
    output = processes.run(*command, status=status, seconds=280, env=variables).stdout
    assert "NO GPU" in output
    return dict(re.findall(r"^(\S+) +(passed|FAILED) +\d+ ", output, re.M))


def test_it_passes_on_the_doubles(kit, torch_python):
    parts = set(processes.run(kit / "run", "--list").stdout.split())
    assert {"fsdp2", "expandable-segments", "compression-hook", "overlap"} < parts
    assert rehearse(kit, torch_python, *parts, status=0) == dict.fromkeys(parts, "passed")


def test_a_wrong_sum_fails_it(kit, torch_python):
    parts = {"exact": "passed", "nccl": "FAILED", "nccl-machines": "FAILED"}
    assert rehearse(kit, torch_python, *parts, status=1, DOUBLE_WRONG_SUM="1") == parts


def test_a_part_that_cannot_run_is_a_failure(kit, torch_python, tmp_path):
    shutil.copytree(kit, tmp_path / "kit")
    (tmp_path / "kit/doubles/libnccl.so.2").write_text("not a library")
    assert rehearse(tmp_path / "kit", torch_python, "nccl", status=1) == {"nccl": "FAILED"}


def test_a_gpu_without_a_working_python_is_a_failure(kit):
    variables = {"LD_LIBRARY_PATH": str(kit / "doubles"), "PYTHON": "false"}
    assert "false" in processes.run(kit / "run", status=1, env=variables).stderr


def test_a_driver_without_a_gpu_is_no_failure(kit):
    processes.run(kit / "run", "--doubles", status=77, env={"DOUBLE_GPUS": "0"})


@pytest.fixture
def bare_root(kit, tmp_path):
    """It has the kit, glibc and a shell."""
    if os.geteuid() != 0:
        pytest.skip("chroot needs root")
    tools = [shutil.which(name) for name in ("bash", "dirname", "env", "readlink")]
    linked = processes.run("ldd", *tools, *kit.glob("bin/*")).stdout
    libraries = re.findall(
        r"(/\S*/(?:ld-linux|lib(?:c|m|dl|rt|pthread|tinfo)\.so)\S*) \(0x", linked
    )
    places = {path: f"usr/bin/{pathlib.Path(path).name}" for path in tools}
    places |= {path: path[1:] for path in libraries}
    for path, place in places.items():
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / place)
    (tmp_path / "dev").mkdir()
    shutil.copytree(kit, tmp_path / "kit")
    return tmp_path


def run_in(root, status):
    chroot = shutil.which("chroot", path=f"{os.environ['PATH']}:/usr/sbin")
    variables = {"PATH": "/usr/bin", "LD_LIBRARY_PATH": None}
    return processes.run(chroot, root, "/kit/run", status=status, env=variables).stderr


def test_in_a_bare_root_it_looks_for_a_gpu(bare_root):
    assert "libcuda.so.1" in run_in(bare_root, status=77)
    (bare_root / "dev/nvidia0").touch()
    assert "driver" in run_in(bare_root, status=1)


@pytest.mark.parametrize("library", ["libevent_extra", "liburing"])
def test_a_missing_library_is_a_failure(bare_root, library):
    (missing,) = bare_root.glob(f"kit/lib/{library}*")
    missing.unlink()
    assert library in run_in(bare_root, status=1)
