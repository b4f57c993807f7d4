"""The programs on the doubles of CUDA's driver and NCCL, and on a machine with neither."""

import json
import os
import sys

import processes
import pytest

UUIDS = ",".join(f"GPU-{n}8a7b6c5-d4e3-f2a1-b0c9-d8e7f6a5b4c3" for n in range(3))


def run(*command, **variables):
    hidden = {name: None for name in os.environ if name.endswith("_VISIBLE_DEVICES")}
    return processes.run(*command, status=None, seconds=200, env=hidden | variables)


@pytest.fixture
def doubles(build):
    folder = build / "t/gpu/doubles/.libs"
    if not (folder / "libnccl.so.2").exists():
        pytest.skip("the doubles need cuda.h and nccl.h, which t/gpu/headers installs")
    return {"LD_LIBRARY_PATH": str(folder), "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2,0", "NVIDIA_VISIBLE_DEVICES": "0,1,2"}, 2),
        ({"CUDA_VISIBLE_DEVICES": UUIDS}, 3),
        ({"CUDA_VISIBLE_DEVICES": "1,-1,2"}, 1),
        ({"NVIDIA_VISIBLE_DEVICES": UUIDS}, 3),
        ({"NVIDIA_VISIBLE_DEVICES": "all", "DOUBLE_GPUS": "5"}, 5),
        ({"NVIDIA_VISIBLE_DEVICES": "all", "DOUBLE_GPUS": "0"}, 0),
        ({"NVIDIA_VISIBLE_DEVICES": "none"}, 0),
        ({"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "0,1"}, 0),
    ],
)
def test_a_rank_starts_for_each_gpu(build, doubles, variables, ranks):
    command = [build / "bpsr-run", "--no-prefix", "printenv", "BYTEPS_LOCAL_RANK"]
    result = run(*command, **doubles, **variables)
    assert sorted(result.stdout.split()) == [str(rank) for rank in range(ranks)]
    assert ("give the number of ranks" in result.stderr) == (ranks == 0) == (result.returncode != 0)

    result = run(*command, **doubles, **variables, DMLC_ROLE="worker", DMLC_NUM_WORKER="1")
    numbers = [line for line in result.stdout.splitlines() if line.isdigit()]
    assert sorted(numbers) == [str(rank) for rank in range(max(ranks, 1))]


def test_the_example(build, doubles):
    result = run(
        build / "bpsr-run", build / "t/gpu/cuda-mean", **doubles, CUDA_VISIBLE_DEVICES="0,1"
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("element 10 averages 10.5") == 2


def bench(build, launch, flags, **variables):
    command = [build / "bpsr-run", "--no-prefix", *launch.split(), build / "bpsr-bench"]
    return run(*command, "--device", "cuda", "-j", "-n1", "-w0", *flags.split(), **variables)


@pytest.mark.parametrize(
    ("launch", "flags", "counter"),
    [
        ("-n 4", "-s 8K -d all -o avg", "nccl_bytes"),
        ("-n 2", "-s 64K --op all-to-all", "nccl_bytes"),
        ("-n 2 -s 1", "-s 64K --op all-gather", "staged_bytes"),
        ("-n 2 -s 0", "-s 1M -W shuffle --tensors 20 -i", "staged_bytes"),
    ],
)
def test_bench(build, doubles, tmp_path, launch, flags, counter):
    result = bench(build, launch, flags, **doubles, BPSR_COUNTERS_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert (document["device"], document["wrong"]) == ("cuda", 0)
    assert json.loads((tmp_path / "rank-1.json").read_text())["cores"][0][counter] >= 8192


def test_bench_checks_what_is_on_the_gpu(build, doubles):
    assert "1 wrong element" in bench(build, "-n 2", "-s 4K --spoil", **doubles).stderr


def test_without_nccl_shared_memory_serves(build, doubles, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(f"{doubles['LD_LIBRARY_PATH']}/libcuda.so.1")
    (tmp_path / "libnccl.so.2").write_text("not a library")
    variables = doubles | {"LD_LIBRARY_PATH": str(tmp_path), "BPSR_COUNTERS_DIR": str(tmp_path)}
    result = bench(build, "-n 2", "-s 1M", **variables)
    assert result.returncode == 0, result.stderr
    assert "rank 0 can't load libnccl.so.2" in result.stderr
    cores = json.loads((tmp_path / "rank-0.json").read_text())["cores"]
    assert sum(core["local_summed_bytes"] for core in cores) >= 1 << 18


def test_without_a_driver_the_error_says_so(build):
    if run(sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')").returncode == 0:
        pytest.skip("this machine has a driver")
    result = bench(build, "-n 1", "-s 4K")
    assert result.returncode != 0
    assert "can't load NVIDIA's driver" in result.stderr or "no CUDA support" in result.stderr
