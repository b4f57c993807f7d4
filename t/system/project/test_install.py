"""What make install gives, used as a stranger's project would use it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[3]
PROGRAMS = sorted(page.stem for page in (SOURCE / "man").glob("*.1"))
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]

# Both C11 and C++11. bpsr.h comes first, to show that it needs no other header.
TRAINER = r"""
#include <bpsr.h>

#include <stdio.h>

int main(void) {
    bpsr_config config = BPSR_CONFIG_INIT;
    bpsr_info info = BPSR_INFO_INIT;
#ifdef __cplusplus
    bpsr_options plain = BPSR_OPTIONS_INIT, *options = &plain;
    plain.name = "weight";
#else
    const bpsr_options *options = BPSR_OPTIONS(.name = "weight", .priority = 3);
#endif
    bpsr_job *job;
    bpsr_op *op;
    if (bpsr_init(&job, &config) != 0)
        return puts(bpsr_error()), 1;
    float value = (float)bpsr_rank(job) + 1;
    if (bpsr_push_pull(job, &value, &value, 1, BPSR_FLOAT32, BPSR_SUM, options, &op) != 0 ||
        bpsr_wait(op) != 0 || bpsr_get_info(job, &info) != 0)
        return puts(bpsr_error()), 1;
    printf("sum %g with %d servers\n", value, (int)info.servers);
    return bpsr_shutdown(job) != 0;
}
"""

CTYPES_TRAINER = """
import ctypes, sys

bpsr = ctypes.CDLL(sys.argv[1])
job, op, value = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_float(1.5)
pointer, one, float32, add = ctypes.byref(value), ctypes.c_size_t(1), 3, 1
assert bpsr.bpsr_init(ctypes.byref(job), None) == 0
assert bpsr.bpsr_push_pull(job, pointer, pointer, one, float32, add, None, ctypes.byref(op)) == 0
assert bpsr.bpsr_wait(op) == 0 and bpsr.bpsr_shutdown(job) == 0
print("sum", value.value)
"""


def run(*command, env=None):
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def needed(binary):
    return re.findall(r"\(NEEDED\).*\[(.+)\]", run("readelf", "--dynamic", binary))


def symbols(binary, which):
    """Pairs of a dynamic symbol's type and its name, with any version."""
    return [line.split()[-2:] for line in run("nm", "--dynamic", which, binary).splitlines()]


@pytest.fixture(scope="module")
def make(build, sanitized):
    if sanitized:
        pytest.skip("a sanitized build needs its runtime, and has no jemalloc")

    def make(target, folder):
        """Gives the prefix. Unlike prefix=, DESTDIR also moves what --libdir and its like named."""
        run("make", "-C", build, target, f"DESTDIR={folder}")
        configured = re.search(r"^prefix=/(.*)", (build / "bpsr.pc").read_text(), re.MULTILINE)
        return folder / configured[1]

    return make


@pytest.fixture(scope="module")
def prefix(make, tmp_path_factory):
    return make("install", tmp_path_factory.mktemp("installed"))


@pytest.fixture(scope="module")
def library(prefix):
    return prefix / "lib/libbpsr.so"


def pkg_config(prefix, *flags):
    env = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    return shlex.split(
        run("pkg-config", f"--define-variable=prefix={prefix}", *flags, "bpsr", env=env)
    )


def test_everything_is_installed(prefix):
    installed = files_under(prefix)
    assert {"lib/libbpsr.so", "lib/libbpsr.so.0", "lib/libbpsr.a"} <= installed
    assert "lib/pkgconfig/bpsr.pc" in installed
    assert files_under(prefix / "include") == {"bpsr.h"}
    assert files_under(prefix / "bin") == set(PROGRAMS)
    assert all((prefix / name).exists() for name in installed), "a link dangles"


def test_the_manual_is_installed(prefix):
    written = [path.name for path in SOURCE.glob("man/*.[1-9]")]
    promised = ["bpsr.7", "bpsr-env.7", "bpsr-protocol.7", "bpsr_init.3"]
    pages = [*written, *promised, *(f"{program}.1" for program in PROGRAMS)]
    assert {f"man{page[-1]}/{page}" for page in pages} - files_under(prefix / "share/man") == set()


@pytest.mark.parametrize("linking", ["shared", "static"])
@pytest.mark.parametrize(
    ("compiler", "standard", "file"), [("cc", "c11", "main.c"), ("c++", "c++11", "main.cc")]
)
def test_a_program_builds_with_pkg_config(prefix, tmp_path, compiler, standard, file, linking):
    program, env = tmp_path / "trainer", dict(os.environ)
    (tmp_path / file).write_text(TRAINER)
    if linking == "static":
        flags = ["-static", *pkg_config(prefix, "--static", "--cflags", "--libs")]
    else:
        flags = pkg_config(prefix, "--cflags", "--libs")
        env["LD_LIBRARY_PATH"] = str(prefix / "lib")
    run(compiler, f"-std={standard}", *STRICT, "-o", program, tmp_path / file, *flags)
    assert ("libbpsr.so.0" in needed(program)) == (linking == "shared")
    assert run(program, env=env) == "sum 1 with 0 servers\n"
    output = run(prefix / "bin/bpsr-run", "-n", "3", "-s", "1", program, env=env)
    assert output.count("sum 6 with 1 servers") == 3


def configure_with_cmake(prefix, folder, lines):
    if shutil.which("cmake") is None:
        pytest.skip("needs cmake")
    (folder / "CMakeLists.txt").write_text("cmake_minimum_required(VERSION 3.19)\n" + lines)
    return run("cmake", "-S", folder, "-B", folder / "out", f"-DCMAKE_PREFIX_PATH={prefix}")


@pytest.mark.parametrize("linking", ["shared", "static"])
def test_a_program_builds_with_cmake_from_a_moved_installation(prefix, tmp_path, linking):
    moved, program = tmp_path / "new home", tmp_path / "out/trainer"
    left_out = ["bin", "share", "libbpsr.so*" if linking == "static" else "libbpsr.a"]
    shutil.copytree(prefix, moved, symlinks=True, ignore=shutil.ignore_patterns(*left_out))
    (tmp_path / "main.c").write_text(TRAINER)
    project = """
        project(trainer C)
        find_package(bpsr REQUIRED)
        find_package(bpsr 0.1 REQUIRED)
        add_executable(trainer main.c)
        target_link_libraries(trainer bpsr::bpsr)
    """
    configure_with_cmake(moved, tmp_path, project)
    commands = run("cmake", "--build", tmp_path / "out", "--verbose")
    assert f"{moved}/include" in commands and f"{moved}/lib/libbpsr." in commands
    assert ("libbpsr.so.0" in needed(program)) == (linking == "shared")
    assert run(program) == "sum 1 with 0 servers\n"


def test_cmake_accepts_only_the_versions_that_are_asked_for(prefix, tmp_path):
    (ours,) = pkg_config(prefix, "--modversion")
    good = ["0.0.1", ours, f"{ours} EXACT", f"0.0.1...{ours}", f"{ours}...<99"]
    bad = ["99", "0.0.1 EXACT", f"0.0.1...<{ours}", "0.0.1...0.0.2"]
    project = "project(versions NONE)\n" + "".join(
        f'find_package(bpsr {wanted} QUIET)\nmessage(STATUS "[{wanted}] ${{bpsr_FOUND}}")\n'
        for wanted in good + bad
    )
    found = dict(re.findall(r"\[(.+)\] (\d)", configure_with_cmake(prefix, tmp_path, project)))
    assert found == dict.fromkeys(good, "1") | dict.fromkeys(bad, "0")


def test_the_exports_are_the_headers_functions_all_versioned(prefix, library):
    header = run("cc", "-E", "-P", prefix / "include/bpsr.h")
    declared = set(re.findall(r"\b(bpsr_\w+)\s*\(", header))
    # The version nodes are listed too, as absolute symbols.
    exported = [name for kind, name in symbols(library, "--defined-only") if kind != "A"]
    assert {name.partition("@")[0] for name in exported} == declared
    assert [name for name in exported if not re.search(r"@BPSR_\d+\.\d+$", name)] == []


def test_what_was_released_is_unchanged(prefix, tmp_path):
    source, program = Path(__file__).with_name("released.c"), tmp_path / "released"
    run("cc", "-std=c11", *STRICT, "-o", program, source, *pkg_config(prefix, "--cflags", "--libs"))
    run(program, env={"LD_LIBRARY_PATH": str(prefix / "lib")})
    assert "libbpsr.so.0" in needed(program)
    used = [name for _, name in symbols(program, "--undefined-only") if name.startswith("bpsr_")]
    assert {name.partition("@")[2] for name in used} == {"BPSR_0.1"}


def test_the_static_library_keeps_to_its_prefix(prefix):
    listing = run("nm", "--defined-only", "--extern-only", prefix / "lib/libbpsr.a")
    names = re.findall(r"^\w+ \w (\S+)$", listing, re.MULTILINE)
    assert "bpsr_init" in names
    assert [name for name in names if not name.startswith("bpsr_")] == []


def test_the_library_never_ends_its_host_takes_its_signals_or_locks(prefix, library):
    forbidden = re.compile(
        r"abort|__assert_fail|_?exit|_Exit|quick_exit|v?errx?|raise|kill"
        r"|(__sysv_|sysv_|bsd_)?signal|sigset"
        r"|pthread_(mutex|spin|cond|rwlock)\w*|mtx_\w+|cnd_\w+|sem_\w+"
    )
    imported = [name.partition("@")[0] for _, name in symbols(library, "--undefined-only")]
    assert "pthread_create" in imported
    assert [name for name in imported if forbidden.fullmatch(name)] == []
    # That one gives the host back the handlers that libfabric takes, as test_rdma.py checks.
    listing = run("nm", "--print-file-name", "--undefined-only", prefix / "lib/libbpsr.a")
    assert set(re.findall(r"([\w.]+): +U sigaction$", listing, re.MULTILINE)) <= {"libfabric.o"}


def test_python_can_load_the_library(prefix, library):
    assert "jemalloc" not in run("ldd", library)
    assert "-ljemalloc" not in pkg_config(prefix, "--static", "--libs")
    output = run(prefix / "bin/bpsr-run", "-n", "2", sys.executable, "-c", CTYPES_TRAINER, library)
    assert output.count("sum 3.0") == 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_describes_itself(prefix, name):
    program = prefix / "bin" / name
    (version,) = pkg_config(prefix, "--modversion")
    assert re.match(
        rf"{name} {re.escape(version)} \(jemalloc \d", run(program, "--version", env={})
    )
    usage = run(program, "--help", env={})
    assert all(word in usage for word in (name, "--help", "--version", "--print-config"))
    config = run(program, "--print-config", env={"BPSR_CORES": "3", "BPSR_TOKEN": "swordfish"})
    assert re.search(r"^BPSR_CORES=3 ", config, re.MULTILINE)
    assert "swordfish" not in config


@pytest.mark.parametrize("name", ["lib/libbpsr.so", *(f"bin/{name}" for name in PROGRAMS)])
def test_nothing_needs_cuda_nccl_or_python(prefix, name):
    loaded = [line.split()[0] for line in run("ldd", prefix / name).splitlines()]
    assert [each for each in loaded if re.search("cuda|nccl|nvidia|python|torch", each)] == []
    assert any("jemalloc" in each for each in loaded) == name.startswith("bin/")


def test_a_job_runs_with_only_the_installed_programs(prefix):
    env = {"PATH": str(prefix / "bin")}
    run("bpsr-run", "-n", "2", "-s", "1", "bpsr-bench", "-b", "1M", "-e", "1M", env=env)


def test_uninstalling_leaves_nothing(make, tmp_path):
    make("install", tmp_path)
    assert files_under(tmp_path)
    make("uninstall", tmp_path)
    assert files_under(tmp_path) == set()
