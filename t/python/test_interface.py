"""What is public is kept for good, so nothing may become so by accident."""

import importlib
import inspect
import pathlib
import pickle
import re

import bpsr
import pytest

TOP = pathlib.Path(bpsr.__file__).parents[1]
PUBLIC = {
    ".".join(parts).removesuffix(".__init__"): path
    for package in ("bpsr", "byteps")
    for path in (TOP / package).rglob("*.py")
    if not re.search(r"(^|/)_(?!_init__)", str(path.relative_to(TOP)))
    for parts in [path.relative_to(TOP).with_suffix("").parts]
}


def test_bpsr_has_these_public_modules():
    own = {name for name in PUBLIC if name.partition(".")[0] == "bpsr"}
    assert own == {"bpsr", "bpsr.elastic", "bpsr.jax", "bpsr.torch", "bpsr.torch.elastic"}


def test_public_modules_list_their_names():
    for name, path in PUBLIC.items():
        code = re.sub(r'''(?s)""".*?"""''', "", path.read_text(), count=1)
        assert not code.strip() or "__all__" in code or "import *" in code, name


@pytest.mark.parametrize(
    "name",
    [
        "bpsr",
        "bpsr.elastic",
        "bpsr.torch",
        "byteps.torch",
        "byteps.torch.parallel",
        "byteps.torch.elastic",
        "byteps.torch.compression",
    ],
)
def test_classes_show_and_pickle_under_public_names(name):
    module = importlib.import_module(name)
    for each in filter(inspect.isclass, map(vars(module).get, module.__all__)):
        assert each.__module__ in PUBLIC, each
        assert pickle.loads(pickle.dumps(each)) is each


def test_an_error_keeps_its_status_in_a_pickle():
    copy = pickle.loads(pickle.dumps(bpsr.Error("late", bpsr.Status.TIMEOUT)))
    assert (type(copy), str(copy), copy.status) == (bpsr.Error, "late", bpsr.Status.TIMEOUT)
