"""Jobs in a locked-down container, beside other jobs, and with settings as people type them."""

import os
import re
import subprocess

import pytest
from harness import DEADLINE_SECONDS
from operations import MIB

# $1 is the build, and the rest are the launcher's flags. Only /tmp and /dev/shm can be written.
LOCKED_DOWN = r"""
set -eu
build=$1; shift
mount -t tmpfs -o mode=755 none /usr/local
cp "$build/bpsr-run" "$build/bpsr-sched" "$build/bpsr-server" "$build/bpsr-bench" \
    "$build/t/system/trainer" /usr/local
mount -o remount,ro /usr/local
mount -t tmpfs -o size=64m none /dev/shm
mount -t tmpfs none /tmp
cd /usr/local
user="prlimit --memlock=8388608 setpriv --reuid=65534 --regid=65534 --clear-groups"
$user ./bpsr-run "$@" ./bpsr-bench --size 80M --iterations 1 --warm-up 0 >&2
$user ./bpsr-run "$@" sh -c 'echo $$; exec ./trainer' 2>&1 | {
    ranks=
    while read -r _ word rest; do
        case $word$rest in
        trainer:running) kill -KILL $ranks 2>/dev/null || true ;;
        *[!0-9]*) ;;
        *) ranks="$ranks $word" ;;
        esac
        echo "$word $rest" >&2
    done
}
find /tmp /dev/shm -mindepth 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-n 2", "-n 2 -s 1"])
def test_an_ordinary_user_needs_no_writable_place_and_leaves_no_file(build, flags):
    probe = subprocess.run(["unshare", "--mount", "true"], capture_output=True, check=False)
    if os.geteuid() != 0 or probe.returncode != 0:
        pytest.skip("it needs root, and a mount namespace")
    if build.is_relative_to("/usr/local"):
        pytest.skip("it hides /usr/local, where the build is")
    command = ["unshare", "--mount", "sh", "-c", LOCKED_DOWN, "sh", build, *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "killed by SIGKILL" in result.stderr
    assert "warning" not in result.stderr


@pytest.mark.parametrize("launcher", ["bpsr-run", "with-servers", "bpslaunch"])
def test_jobs_that_are_launched_alike_at_once_never_meet(build, launcher):
    """Their step counts differ, so a rank in the wrong job would fail it."""
    flags = {"bpsr-run": "-n 2", "with-servers": "-n 2 -s 1", "bpslaunch": ""}[launcher]
    variables = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1", "NVIDIA_VISIBLE_DEVICES": "0,1"}
    command = [build / "bpsr-run", *flags.split(), build / "t/system/trainer"]
    jobs = [
        subprocess.Popen(command, env=os.environ | variables | {"TRAINER_STEPS": str(steps)})
        for steps in (1, 2, 3)
    ]
    try:
        assert [job.wait(DEADLINE_SECONDS) for job in jobs] == [0, 0, 0]
    finally:
        for job in jobs:
            job.kill()
            job.wait()


def test_values_mean_what_people_meant(job):
    address = f"127.0.0.1:{job.reserve_port()}"
    job.settings |= {"DMLC_PS_ROOT_URI": f"tcp://{address}\r", "DMLC_PS_ROOT_PORT": ""}
    job.settings |= {"DMLC_NUM_WORKER": " 2 ", "DMLC_NUM_SERVER": "1\r", "DMLC_ROLE": "Worker"}
    job.settings |= {"BYTEPS_FORCE_DISTRIBUTED": "true", "BYTEPS_LOG_HIDE_TIME": "On"}
    job.settings |= {"BYTEPS_PARTITION_BYTES": "32K", "BPSR_EMBED_SERVER": "Off", "BPSR_CORES": 1}
    job.add_scheduler()
    job.add_server(BPSR_PEER_TIMOUT=5)
    for machine in range(2):
        job.add_worker(DMLC_WORKER_ID=f"{machine}\r")
    job.assemble()
    job.check(job.make.push_pull(MIB, "uint8"))
    job.finish()
    assert job.total("server-0", "slots") == 32 + 1  # And the call's home.
    assert job.servers[0].said() == (
        "bpsr-server: warning: BPSR_PEER_TIMOUT is not a bpsr variable; did you mean "
        "BPSR_PEER_TIMEOUT?\n"
    )


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("DMLC_NUM_WORKER", "two", "a whole number from 1"),
        ("BYTEPS_FORCE_DISTRIBUTED", "maybe", "true, yes or on"),
        ("BYTEPS_PARTITION_BYTES", "4X", "such as 4096000 or 4M"),
        ("DMLC_PS_ROOT_URI", "http://node0/", "a host, with or without a port"),
        ("DMLC_NODE_HOST", "node0:port", "a host, with or without a port"),
    ],
)
def test_a_value_that_means_nothing_is_refused_with_what_is_accepted(job, name, value, accepted):
    cause = f'{name} is "{value}", but it must be .*{accepted}'
    job.add_worker(**{name: value}).joined().check_failed("CONFIG", cause)
    server = job.add_server(**{name: value})
    assert server.exit_status() == 2
    server.wait_to_say(cause)


def test_a_role_that_means_nothing_stops_the_launcher_and_not_a_trainer(build, job):
    job.add_worker(DMLC_ROLE="Trainer").joined().check()
    command = [build / "bpsr-run", "true"]
    ended = subprocess.run(command, env={"DMLC_ROLE": "Trainer"}, capture_output=True, text=True)
    assert ended.returncode == 2
    assert re.search('is "Trainer", but it must be .*worker.server.scheduler', ended.stderr)
