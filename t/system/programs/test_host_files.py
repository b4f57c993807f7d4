"""How the recipes read host files. Stand-ins take the place of mpirun and the scheduler."""

import os
import subprocess
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[3] / "examples/clusters"

# For the workers, it runs the command once for each line.
MPIRUN = """#!/bin/sh
case "$*" in *bpsr-server) exit ;; esac
hosts=$2 rank=0
while [ "$1" != sh ]; do shift; done
while read -r host; do
    printf '%s, %s servers:' "$host" "$DMLC_NUM_SERVER"
    OMPI_COMM_WORLD_RANK=$rank "$@" </dev/null
    rank=$((rank + 1))
done <"$hosts"
"""

READ = [
    ("slots", b"\xef\xbb\xbfa\r\n\r\n  b\t# spare \xc3\xa9\r\n# c\r\n", ["a", "b"]),
    ("port", b"a\rb\r", ["a", "b"]),
    ("slots", b"# none\n\n", []),
    ("slots", b"a:2\nb SLOTS = 04 max-slots=8\n", ["a slots=2", "b slots=4 max_slots=8"]),
    ("slots", b"a slots=0\nb", ["b"]),
    ("slots", b"Node0\nb\nnode0\nNODE0.\n", ["Node0 slots=3", "b"]),
    ("port", b"cpu0\nCPU0\na slots=2\na slots=2", ["cpu0", "a slots=2"]),
    ("port", b"a:22\nme@b:2222 slots=8\n", ["a port=22", "me@b slots=8 port=2222"]),
    ("slots", b"10.0.0.1 user=me port=2\nfd00::2\n", ["me@10.0.0.1 port=2", "fd00::2"]),
]
REFUSED = [
    *(("slots", line, "one host on each line") for line in (b"b c", b"b 4", b"10.0.0.2 b")),
    *(("port", line, "not a host name") for line in (b"b,c", b"n[0-3]", b"-oX", b"b:", b"slots=2")),
    ("port", "b\n".encode("utf-16"), "plain ASCII"),
    ("port", b"b:2", 'write "b slots=2" or "b port=2"'),
    ("slots", b"b:2222", 'write "b slots=2222" or "b port=2222"'),
    ("slots", b"b slots=two", "whole number"),
    ("slots", b"b:2 slots=4", "gives slots twice"),
    ("slots", b"b gpus=2", "only slots="),
    ("port", b"b:70000", "1 to 65535"),
    ("port", b"A:2222", "line 1 has this host too"),
    ("slots", b"a slots=2", "line 1 has this host too"),
]


@pytest.fixture
def run(tmp_path):
    """Runs a script. Arguments that are bytes become files, named by their place."""
    for name, text in {"mpirun": MPIRUN, "bpsr-sched": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(script, *arguments):
        command = [EXAMPLES / script]
        for place, argument in enumerate(arguments):
            if isinstance(argument, bytes):
                (tmp_path / f"file {place}").write_bytes(argument)
            command.append(f"file {place}" if isinstance(argument, bytes) else argument)
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("colon", "text", "hosts"), READ)
def test_a_file_is_read_as_meant(run, colon, text, hosts):
    done = run("read-hosts.sh", colon, text)
    assert (done.returncode, done.stdout.splitlines(), done.stderr) == (0, hosts, "")


@pytest.mark.parametrize(("colon", "line", "cause"), REFUSED)
def test_a_doubtful_line_is_refused_by_its_number(run, colon, line, cause):
    done = run("read-hosts.sh", colon, b"a slots=2\r\n\r\n" + line)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("file 1, line 3: ") and cause in done.stderr


@pytest.mark.parametrize("script", ["mpirun.sh", "hostfiles.sh"])
def test_the_scripts_start_nothing_after_a_refusal(run, script):
    for workers, servers, cause in [
        (b"a b", b"c", "file 0, line 1"),
        (b"a", b"c\nd e", "file 1, line 2"),
        (b"\r\n", b"c", "file 0 names no host"),
        (b"a", "absent", "absent: No such file"),
    ]:
        done = run(script, workers, servers, "sh", "-c", "echo")
        assert done.returncode != 0 and done.stdout == "" and cause in done.stderr


def test_mpirun_gets_clean_files_and_the_number_of_servers(run):
    done = run("mpirun.sh", b"a:2\r\nb\r\nb\r\n", b"c\r\nd\r\nC\r\n\r\n", "sh", "-c", "echo")
    assert done.stdout.splitlines() == ["a slots=2, 2 servers:", "b slots=2, 2 servers:"]


def test_slots_become_the_gpus_of_one_bpslaunch(run):
    show = 'echo " $DMLC_WORKER_ID of $DMLC_NUM_WORKER, ${NVIDIA_VISIBLE_DEVICES-any}"'
    done = run("hostfiles.sh", b"a\nb:2222 slots=3\n", b"", "sh", "-c", show)
    assert done.stdout.splitlines() == [
        "a slots=1, 0 servers: 0 of 2, any",
        "b slots=1 port=2222, 0 servers: 1 of 2, 0,1,2",
    ]
