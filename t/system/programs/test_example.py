"""The example trainer, under bpsr-run and bpslaunch."""

import gzip
import os
import random
import re
import signal
import struct
from pathlib import Path

import pytest
from facts import about, check_names
from processes import run, wait_until

DATA = Path("/usr/share/datasets/fashion-mnist")
AGREEMENT = "every rank holds the same weights"
REPORT = re.compile(r"step +\d+/\d+ .* loss ([\d.]+) +test accuracy ([\d.]+)%")


def write_idx(path, shape, content):
    header = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)
    path.write_bytes(gzip.compress(header + bytes(content)))


@pytest.fixture
def trainer(build):
    program = build / "examples" / "fashion-mnist"
    if not program.exists():
        pytest.skip("the example needs zlib")
    return program


@pytest.fixture
def stripes(tmp_path):
    """A small data set in the same format: the label says which row is bright, amid noise."""
    generator = random.Random(1)
    for part, count in [("train", 500), ("t10k", 101)]:
        labels = [generator.randrange(10) for _ in range(count)]
        images = bytearray(count * 784)
        for start, label in zip(range(0, len(images), 784), labels, strict=True):
            images[start + 28 * label : start + 28 * label + 28] = b"\xff" * 28
            for pixel in generator.sample(range(784), 20):
                images[start + pixel] = generator.randrange(256)
        write_idx(tmp_path / f"{part}-images-idx3-ubyte.gz", (count, 28, 28), images)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte.gz", (count,), labels)
    return tmp_path


def reports(result):
    """Each report's loss and accuracy, from a run that ended in agreement."""
    assert result.stdout.count(AGREEMENT) == 1
    return [(float(loss), float(accuracy)) for loss, accuracy in REPORT.findall(result.stdout)]


@pytest.mark.slow
def test_it_learns_fashion_mnist(build, trainer, sanitized):
    if not DATA.exists():
        pytest.skip("needs the package dataset-fashion-mnist")
    if sanitized:
        assert reports(run(build / "bpsr-run", "-n", "2", trainer, "--steps", "3", seconds=None))
        return
    first, *_, last = reports(run(build / "bpsr-run", "-n", "4", trainer, seconds=None))
    assert last[0] < first[0]
    assert last[1] > 86


@pytest.mark.parametrize("job", ["-n 2", "-n 7", "-n 8", "-n 3 -s 0", "-n 3 -s 2", "-n 1 -s 1"])
def test_any_job_learns_what_one_rank_does(build, trainer, stripes, sanitized, job):
    command = [trainer, "--data", stripes, "--steps", "2" if sanitized else "20"]
    (alone,) = reports(run(build / "bpsr-run", "-n", "1", *command))
    (together,) = reports(run(build / "bpsr-run", *job.split(), *command))
    assert together == (pytest.approx(alone[0], abs=0.002), pytest.approx(alone[1], abs=1))
    assert sanitized or together[1] > 95


def test_under_bpslaunch(build, trainer, stripes):
    env = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1", "NVIDIA_VISIBLE_DEVICES": "0,1,2"}
    result = run(build / "bpsr-run", trainer, "--data", stripes, "--steps", "2", env=env)
    assert "on 3 ranks" in result.stdout
    assert reports(result)


@pytest.mark.parametrize("job", ["-n 3", "-n 3 -s 1"])
def test_a_killed_rank_is_named_and_not_its_victims(build, trainer, stripes, processes, job):
    note_pid = ["sh", "-c", f'echo $$ > "{stripes}/rank$RANK"; exec "$@"', "sh"]
    endless = [trainer, "--data", stripes, "--steps", "1000000000"]
    launcher = processes.spawn(build / "bpsr-run", *job.split(), *note_pid, *endless)
    wait_until(lambda: "on 3 ranks" in launcher.printed(), "the training")
    os.kill(int((stripes / "rank2").read_text()), signal.SIGKILL)
    errors = launcher.finish(137).stderr
    check_names(errors, about("bpsr-run: rank 2", "SIGKILL"))
    assert "[0] fashion-mnist: " in errors


def test_missing_data_names_the_package(trainer, tmp_path):
    errors = run(trainer, "--data", tmp_path, status=1).stderr
    assert f"{tmp_path}/train-images-idx3-ubyte.gz" in errors
    assert "dataset-fashion-mnist" in errors


@pytest.mark.parametrize(
    ("name", "shape", "content", "complaint"),
    [
        ("t10k-images-idx3", (101, 28, 28), [0] * 1000, "cut short"),
        ("t10k-images-idx3", (101, 32, 32), [0] * 101 * 1024, "holds no images"),
        ("t10k-labels-idx1", (101,), [10] * 101, "don't fit"),
        ("t10k-labels-idx1", (100,), [0] * 100, "don't fit"),
    ],
)
def test_damaged_data(trainer, stripes, name, shape, content, complaint):
    write_idx(stripes / f"{name}-ubyte.gz", shape, content)
    assert complaint in run(trainer, "--data", stripes, status=1).stderr


@pytest.mark.parametrize("arguments", ["--steps 0", "--steps 3x", "--epochs 2", "extra"])
def test_bad_usage(trainer, arguments):
    assert "Usage:" in run(trainer, *arguments.split(), status=2).stderr
