"""The torch.distributed backend. Each script in backend/ runs once, for all of its checks."""

import json
import pathlib
import re

import pytest
from warm import run, torchrun

HERE = pathlib.Path(__file__).resolve().parent
SCRIPTS = HERE / "backend"
EXAMPLE = HERE.parents[1] / "examples" / "torch_ddp.py"

pytestmark = pytest.mark.timeout(600)


def each_check(script):
    names = re.findall(r"^def check_(\w+)", (SCRIPTS / script).read_text(), re.MULTILINE)
    return pytest.mark.parametrize("check", names)


def outcomes_of(script, **variables):
    @pytest.fixture(scope="module")
    def outcomes(torch_python, tmp_path_factory):
        folder = tmp_path_factory.mktemp("backend")
        printed = run(folder, [torch_python, SCRIPTS / script, folder], **variables)
        assert "Traceback" not in printed, printed
        return folder

    return outcomes


collectives = outcomes_of("collectives.py")
collectives_on_the_adapter = outcomes_of("collectives.py", TEST_TORCH_ADAPTER="1")
order = outcomes_of("order.py")
tools = outcomes_of("tools.py")
training = outcomes_of("training.py")
lifetimes = outcomes_of("lifetimes.py")


def assert_passed(folder, check, size):
    outcomes = [(folder / f"check_{check}.{rank}").read_text() for rank in range(size)]
    if outcomes[0].startswith("skipped"):
        pytest.skip(outcomes[0])
    failures = [f"rank {rank}: {text}" for rank, text in enumerate(outcomes) if text != "passed"]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@each_check("collectives.py")
def test_collectives(collectives, check):
    assert_passed(collectives, check, 3)


@each_check("collectives.py")
def test_collectives_on_the_adapter(collectives_on_the_adapter, check):
    assert_passed(collectives_on_the_adapter, check, 3)


@each_check("order.py")
def test_order(order, check):
    assert_passed(order, check, 4)


@each_check("tools.py")
def test_tools(tools, check):
    assert_passed(tools, check, 2)


@each_check("training.py")
def test_training(training, check):
    assert_passed(training, check, 4)


@each_check("lifetimes.py")
def test_lifetimes(lifetimes, check):
    assert_passed(lifetimes, check, 2)


def test_the_example_learns_through_bpsr(torch_python, tmp_path):
    printed = torchrun(torch_python, tmp_path, EXAMPLE, BPSR_COUNTERS_DIR=str(tmp_path))
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[-1] < losses[0] / 2
    cores = json.loads((tmp_path / "rank-1.json").read_text())["cores"]
    assert sum(core["pushed_bytes"] for core in cores) >= 100 * 4 * (17 * 64 + 65 * 2)


def test_an_unedited_script_runs_on_bpsr_even_after_a_restart(torch_python, tmp_path):
    arguments = ["--flag", "two words"]
    script = ["-m", "bpsr.torch", SCRIPTS / "unedited.py", *arguments]
    torchrun(torch_python, tmp_path, "--max-restarts=1", *script)
    for rank in range(2):
        assert json.loads((tmp_path / f"rank-{rank}.json").read_text()) == {
            "arguments": arguments,
            "backends": ["bpsr"] * 10,
            "sum": 2000,
            "moved_bytes": 4000,
        }
