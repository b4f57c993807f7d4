"""The manual says what the code does, wherever a program can compare the two."""

import re
import shutil
from pathlib import Path

import processes
import pytest

SOURCE = Path(__file__).resolve().parents[3]
MAN = SOURCE / "man"
PAGES = {path.name: path.read_text() for path in sorted(MAN.glob("*.[1-9]"))}
LIBRARY_PAGES = {name: text for name, text in PAGES.items() if name.endswith(".3")}
HEADER = re.sub(r"/\*.*?\*/", "", (SOURCE / "src/bpsr.h").read_text(), flags=re.S)
EXAMPLES = {
    f"{name}-{number}": block.replace("\\e", "\\")
    for name, text in PAGES.items()
    for number, block in enumerate(re.findall(r"^\.Bd -literal.*?\n(.*?)^\.Ed", text, re.M | re.S))
    if "int main(" in block
}


def run(*command, **options):
    return processes.run(*command, seconds=120, **options).stdout


def section(page, title):
    return re.search(rf"^\.Sh {title}\n(.*?)^\.Sh ", PAGES[page], re.M | re.S)[1]


def functions_of(page):
    return re.findall(r"^\.Nm (\w+)", section(page, "NAME"), re.M)


def declared_variables(build):
    """(name, alias, default, kind) for each row of the table in the code."""
    for line in run(build / "bpsr-sched", "--print-config", bare=True).splitlines():
        name, default, help_text, alias = re.fullmatch(
            r"(\w+)=(\S*) +# default: (.*?)(?: \(also (\w+)\))?", line
        ).groups("")
        if help_text.endswith("with no effect"):
            yield name, alias, default, "Without effect"
        else:
            yield name, alias, default, ""


def documented_variables():
    """The same, from the heads of the list items in bpsr-env(7)."""
    for part in section("bpsr-env.7", "ENVIRONMENT").split(".Ss ")[1:]:
        title = part.partition("\n")[0]
        kind = title if title == "Without effect" else ""
        for head in re.findall(r"^\.It(?: |\n\.)Ev (.*)", part, re.M):
            names, alias, default = re.fullmatch(
                r"(\w+(?: , \w+)*)(?: No or Ev (\w+))?(?: Pq default Cm (\S+))?", head
            ).groups("")
            for name in names.split(" , "):
                yield name, alias, default, kind


def test_variables_are_those_of_the_table(build):
    assert sorted(documented_variables()) == sorted(declared_variables(build))


def test_each_function_is_named_by_one_page():
    declared = re.findall(r"^\w[\w *]*\b(bpsr_\w+)\(", HEADER, re.M)
    assert "bpsr_init" in declared
    named = [function for page in LIBRARY_PAGES for function in functions_of(page)]
    assert sorted(named) == sorted(declared)


@pytest.mark.parametrize("page", LIBRARY_PAGES)
def test_a_page_is_filed_under_its_first_function(page):
    """Installing makes links for all the others."""
    assert functions_of(page)[0] + ".3" == page


def test_types_constants_and_fields_are_described():
    text = "".join(LIBRARY_PAGES.values())
    names = set(re.findall(r"\b(?:bpsr|BPSR)_\w+", HEADER)) - {"BPSR_H"}
    assert names - set(re.findall(r"\w+", text)) == set()

    fields = set(re.findall(r"^    \w[\w *]*\b(\w+);", HEADER, re.M))
    assert "struct_size" in fields
    heads = " ".join(re.findall(r"^\.It Vt .* Va (.*)", text, re.M))
    assert set(re.findall(r"\w+", heads)) == fields


@pytest.mark.parametrize("program", [page[:-2] for page in PAGES if re.match(r"bpsr-.*1", page)])
def test_flags_are_described(build, program):
    offered = re.findall(r"^  (?:-(\w), |    )--([\w-]+)", run(build / program, "--help"), re.M)
    assert ("h", "help") in offered
    described = re.findall(r"^\.It (?:Fl (\w) , )?Fl -([\w-]+)", PAGES[f"{program}.1"], re.M)
    assert sorted(described) == sorted(offered)


def test_counters_are_described():
    declared = re.findall(r"\bX\((\w+)\)", (SOURCE / "src/base/counters.h").read_text())
    assert declared
    described = re.findall(r"^\.It Cm (\w+)", section("bpsr.7", "COUNTERS"), re.M)
    assert sorted(described) == sorted(declared)


def messages():
    """The string literals of the library and the programs, with adjacent ones joined."""
    for folder in ("src", "tools"):
        for path in (SOURCE / folder).rglob("*.[ch]"):
            code = re.sub(r'"[\s\\]*\n\s*"', "", path.read_text())
            yield from re.findall(r'"((?:[^"\\\n]|\\.)*)"', code)


def test_each_troubleshooting_key_is_in_a_message():
    heads = re.findall(r"^\.It (.*)", PAGES["bpsr-troubleshooting.7"], re.M)
    keys = [re.fullmatch(r'Sy "(.+)"', head)[1] for head in heads]
    said = "\n".join(messages())
    assert len(keys) > 50
    assert [key for key in keys if key not in said] == []


def test_every_page_is_installed():
    modules = [MAN / "module.am", *SOURCE.glob("tools/*/module.am")]
    listed = re.findall(r"\bman/([\w-]+\.\d)", "".join(path.read_text() for path in modules))
    assert sorted(listed) == sorted(PAGES)


def test_cited_pages_exist():
    cited = re.findall(r"\b(?:Xr|Sy) (bps\S+) (?:Ns \()?(\d)", "".join(PAGES.values()))
    assert {f"{name}.{number}" for name, number in cited} == set(PAGES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_compiles_and_runs(build, sanitized, tmp_path, name):
    code = EXAMPLES[name]
    if "std::" in code:
        compiler, standard, source = "c++", "-std=c++11", tmp_path / "example.cc"
    else:
        compiler, standard, source = "cc", "-std=c11", tmp_path / "example.c"
    if shutil.which(compiler) is None:
        pytest.skip(f"needs {compiler}")
    source.write_text(code)
    command = [compiler, standard, "-Wall", "-Wextra", "-Wpedantic", "-Werror", source]
    command += ["-I", SOURCE / "src"]

    # A sanitized library links only with its own compiler's runtime.
    if sanitized or not (build / ".libs/libbpsr.so").exists():
        run(*command, "-fsyntax-only")
        return
    program = tmp_path / "example"
    run(*command, "-o", program, "-L", build / ".libs", "-lbpsr")
    if "argv" not in code:
        run(build / "bpsr-run", "-n", "3", program, env={"LD_LIBRARY_PATH": build / ".libs"})
