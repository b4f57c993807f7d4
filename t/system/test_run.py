"""bpsr-run and bpslaunch: what children are given, what comes back, and how jobs end."""

import contextlib
import errno
import json
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

PATIENCE = 60
SHOW_ENVIRONMENT = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
ONE_WORKER = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1"}
TWO_WORKERS = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "2", "DMLC_PS_ROOT_URI": "127.0.0.1"}
UNDER_GDB = {**ONE_WORKER, "BYTEPS_ENABLE_GDB": "1"}

# Shell functions with which children take turns through files, in place of sleeping.
TURNS = """
await() { until [ -s "$1" ]; do sleep 0.01; done; }
mark() { echo "${2:-$$}" > "$1"; }
await_death() { await "$1"; while [ -e "/proc/$(cat "$1")" ]; do :; done; }
"""

# Each rank leaves a child, and an orphan in a session of its own that ignores polite signals.
FAMILY = """
sleep 600 & mark child$RANK $!
(setsid sh -c 'trap "" TERM INT HUP; echo $$ > orphan$RANK; exec sleep 600' &)
await orphan$RANK; mark rank$RANK
"""


def shell(script):
    return ["sh", "-c", TURNS + script]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def read_until(fd, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([fd], [], [], PATIENCE)[0], seen
        more = os.read(fd, 4096)
        assert more, seen
        seen += more
    return seen


def write_program(path, script):
    path.write_text("#!/bin/sh\n" + TURNS + script)
    path.chmod(0o755)


def restore_signals():
    """A test run in the background, or under nohup, inherits some as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Launcher:
    """Starts bpsr-run in a scratch folder."""

    def __init__(self, program, folder):
        self.program = program
        self.folder = folder
        self.processes = []

    def start(self, *arguments, env=None, before=(), **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        inherited = {k: v for k, v in os.environ.items() if k != "NVIDIA_VISIBLE_DEVICES"}
        process = subprocess.Popen(
            [*before, self.program, *arguments],
            cwd=self.folder,
            env={**inherited, **(env or {})},
            start_new_session=True,
            preexec_fn=restore_signals,  # noqa: PLW1509 (these tests start no thread)
            **{**pipes, **options},
        )
        self.processes.append(process)
        return process

    def finish(self, process, stdin=None):
        out, err = process.communicate(stdin, timeout=PATIENCE)
        texts = [(data or b"").decode() for data in (out, err)]
        return subprocess.CompletedProcess(process.args, process.returncode, *texts)

    def run(self, *arguments, status=0, **options):
        result = self.finish(self.start(*arguments, **options))
        assert result.returncode == status, result.stderr
        return result

    def environments(self, *arguments, **options):
        lines = self.run(*arguments, *SHOW_ENVIRONMENT, **options).stdout.splitlines()
        found = [json.loads(line[line.index("{") :]) for line in lines if "{" in line]
        return sorted(found, key=lambda env: (env.get("RANK"), env["BYTEPS_LOCAL_RANK"]))

    def stand_in_daemons(self, scheduler, server):
        """Moves to a copy of the launcher that has these scripts beside it."""
        home = self.folder / "bin"
        home.mkdir()
        self.program = shutil.copy(self.program, home)
        write_program(home / "bpsr-sched", scheduler)
        write_program(home / "bpsr-server", server)

    def marked(self, name):
        path = self.folder / name
        wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
        return int(path.read_text())

    def family(self):
        return [self.marked(f"{who}{n}") for who in ("rank", "child", "orphan") for n in (0, 1)]


@pytest.fixture
def launcher(build, tmp_path):
    launcher = Launcher(build / "bpsr-run", tmp_path)
    yield launcher
    for process in launcher.processes:
        with process:
            process.kill()


@pytest.fixture
def bpslaunch(launcher, tmp_path):
    (tmp_path / "bpslaunch").symlink_to(launcher.program)
    launcher.program = tmp_path / "bpslaunch"
    return launcher


def includes(mapping, **wanted):
    return {name: mapping.get(name) for name in wanted} == wanted


class TestFlags:
    def test_help_and_version(self, launcher):
        assert "--servers" in launcher.run("--help").stdout
        assert launcher.run("--version").stdout.startswith("bpsr-run ")

    @pytest.mark.parametrize(
        ("arguments", "complaint"),
        [
            ("true", "number of ranks"),
            ("-s 1 true", "number of ranks"),
            ("-n 2", "give a command"),
            ("-n 0 true", '-n is "0"'),
            ("-n two true", '-n is "two"'),
            ("-n 2 -s -1 true", '-s is "-1"'),
            ("-n 2 --kill-after soon true", '--kill-after is "soon"'),
            ("-n 2 --io epoll true", 'BPSR_IO is "epoll"'),
            ("-n 2 --nodes 2 true", "--nodes"),
        ],
    )
    def test_bad_usage(self, launcher, arguments, complaint):
        assert complaint in launcher.run(*arguments.split(), status=2).stderr

    def test_flags_reach_the_ranks(self, launcher):
        (env,) = launcher.environments("-n", "1", "--io", "libevent", "--cores=3")
        assert includes(env, BPSR_IO="libevent", BPSR_CORES="3")

    def test_the_commands_arguments_are_its_own(self, launcher):
        result = launcher.run("-n", "1", "printf", "<%s>", "-n", "a  b", "", "--help")
        assert result.stdout == "[0] <-n><a  b><><--help>\n"


class TestEnvironment:
    def test_one_machine(self, launcher):
        environments = launcher.environments("-n", "3")
        assert len(environments) == 3
        for rank, env in zip("012", environments, strict=True):
            assert includes(env, BYTEPS_LOCAL_RANK=rank, BYTEPS_LOCAL_SIZE="3")
            assert includes(env, DMLC_WORKER_ID="0", DMLC_NUM_WORKER="1", DMLC_PS_ROOT_URI=None)
            assert includes(env, RANK=rank, WORLD_SIZE="3", LOCAL_RANK=rank, LOCAL_WORLD_SIZE="3")
            assert includes(env, MASTER_ADDR="127.0.0.1", PYTHONUNBUFFERED="1")

    def test_each_rank_is_a_machine_beside_servers(self, launcher):
        launcher.stand_in_daemons(scheduler="env >&2", server="env >&2")
        environments = launcher.environments("-n", "2", "-s", "3")
        for rank, env in zip("01", environments, strict=True):
            assert includes(env, BYTEPS_LOCAL_RANK="0", BYTEPS_LOCAL_SIZE="1", DMLC_WORKER_ID=rank)
            assert includes(env, DMLC_NUM_WORKER="2", DMLC_NUM_SERVER="3")
            assert includes(env, BYTEPS_FORCE_DISTRIBUTED="1", DMLC_PS_ROOT_URI="127.0.0.1")
            assert includes(env, RANK=rank, WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
            assert env["MASTER_PORT"] != env["DMLC_PS_ROOT_PORT"]

    def test_daemons_share_the_job_but_have_no_rank(self, launcher):
        show = 'echo "$BPSR_TOKEN $BPSR_JOB_ID $DMLC_PS_ROOT_PORT ${RANK-none}"'
        launcher.stand_in_daemons(scheduler=show, server=show)
        lines = launcher.run("-n", "1", "-s", "2", *shell(show), env={"RANK": "7"}).stdout
        seen = dict(line.split("] ") for line in lines.splitlines())
        job = seen.pop("[0").removesuffix(" 0")
        assert seen == dict.fromkeys(["[sched", "[server 0", "[server 1"], job + " none")

    @pytest.mark.parametrize("variable", ["BPSR_TOKEN", "BPSR_JOB_ID"])
    def test_fresh_for_each_job(self, launcher, variable):
        jobs = [launcher.environments("-n", "2", env={variable: "old"}) for _ in range(2)]
        (first,), (second,) = [{env[variable] for env in job} for job in jobs]
        assert first != second
        assert len(first) == 32

    def test_another_jobs_variables_are_cleared(self, launcher, tmp_path):
        (tmp_path / "token").write_text("old")
        stale = {
            "BPSR_TOKEN_FILE": "token",
            "BYTEPS_FORCE_DISTRIBUTED": "1",
            "BYTEPS_GLOBAL_RANK": "9",
            "DMLC_NODE_HOST": "127.0.0.2",
            "DMLC_NUM_SERVER": "4",
            "DMLC_PORT": "1234",
            "DMLC_PS_ROOT_URI": "127.0.0.2",
            "DMLC_ROLE": "server",
        }
        (env,) = launcher.environments("-n", "1", env={**stale, "MINE": "kept"})
        assert not stale.keys() & env.keys()
        assert env["MINE"] == "kept"

    def test_the_schedulers_port_is_held_for_it(self, launcher):
        launcher.stand_in_daemons(scheduler="", server="")
        launcher.start("-n", "1", "-s", "0", *shell("mark port $DMLC_PS_ROOT_PORT; sleep 600"))
        address = ("127.0.0.1", launcher.marked("port"))
        with socket.socket() as other, pytest.raises(OSError, match=str(errno.EADDRINUSE)):
            other.bind(address)
        socket.create_server(address).close()

    def test_only_rank_0_gets_stdin(self, launcher):
        script = "[ $RANK = 0 ] && await read; cat; mark read"
        process = launcher.start("-n", "2", *shell(script), stdin=subprocess.PIPE)
        assert launcher.finish(process, b"hello\n").stdout == "[0] hello\n"

    def test_children_inherit_nothing_of_the_launchers_own(self, launcher):
        launcher.stand_in_daemons(scheduler="", server="")
        show = "ulimit -n; ls /proc/$$/fd"
        lowered = ["sh", "-c", 'ulimit -S -n 200; exec "$@"', "sh"]
        result = launcher.run("-n", "1", "-s", "1", "--no-prefix", *shell(show), before=lowered)
        assert result.stdout.split() == ["200", "0", "1", "2"]
        mask = launcher.run("-n", "1", "grep", "SigBlk", "/proc/self/status").stdout
        assert int(mask.split()[-1], 16) == 0


class TestOutput:
    def test_each_stream_keeps_its_way(self, launcher):
        result = launcher.run("-n", "2", *shell("echo out; echo; printf last; printf err >&2"))
        for rank in "01":
            lines = [line for line in result.stdout.splitlines() if line.startswith(f"[{rank}] ")]
            assert [line[4:] for line in lines] == ["out", "", "last"]
        assert result.stdout.count("\n") == 6
        assert sorted(result.stderr.splitlines(keepends=True)) == ["[0] err\n", "[1] err\n"]

    def test_lines_never_mix(self, launcher):
        script = (
            "import os\n"
            "digit = os.environ['RANK'].encode()\n"
            "for length in [1, 5000, 300000] * 10:\n"
            "    for fd in 1, 2:\n"
            "        os.write(fd, digit * length); os.write(fd, digit + b'\\n')\n"
        )
        result = launcher.run("-n", "3", sys.executable, "-c", script, stderr=subprocess.STDOUT)
        wanted = [f"[{r}] {r * n}" for r in "012" for n in [2, 5001, 300001] * 20]
        assert sorted(result.stdout.splitlines()) == sorted(wanted)

    def test_a_line_longer_than_any_buffer(self, launcher):
        result = launcher.run("-n", "1", sys.executable, "-c", "print('x' * 5000000)")
        assert result.stdout == "[0] " + "x" * 5000000 + "\n"

    def test_progress_redraws_behind_its_prefix(self, launcher):
        result = launcher.run("-n", "1", "printf", r"\r10%%\r20%%\r\ndone\r\n")
        assert result.stdout == "\r[0] 10%\r[0] 20%\r\n[0] done\r\n"

    def test_progress_shows_at_once_and_gives_way(self, launcher, tmp_path):
        script = r"""
        if [ $RANK = 0 ]; then printf '\r10%%'; await again; printf '\r20%%\n'
        else await shown; echo news; fi"""
        process = launcher.start("-n", "2", *shell(script))
        assert read_until(process.stdout.fileno(), b"10%") == b"\r[0] 10%"
        (tmp_path / "shown").write_text("yes")
        assert read_until(process.stdout.fileno(), b"news\n") == b"\n[1] news\n"
        (tmp_path / "again").write_text("yes")
        assert launcher.finish(process).stdout == "[0] 20%\n"

    def test_without_prefixes_stdout_is_the_ranks_bytes(self, launcher):
        launcher.stand_in_daemons(scheduler="echo chatter", server="")
        script = r"""[ $RANK = 1 ] || printf '\n{"a":\0\r1}'"""
        result = launcher.run("-n", "2", "-s", "1", "--no-prefix", *shell(script))
        assert result.stdout == '\n{"a":\0\r1}'
        assert result.stderr == "chatter\n"

    def test_a_full_disk_is_an_error(self, launcher):
        with open("/dev/full", "wb") as full:
            result = launcher.run("-n", "1", "echo", "hello", stdout=full, status=1)
        assert "No space left" in result.stderr

    def test_descriptors_closed_from_the_start(self, launcher):
        closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
        launcher.run("-n", "2", *shell("echo a; echo b >&2; cat"), before=closing)


class TestFailure:
    def test_the_others_are_ended_and_the_last_lines_reported(self, launcher):
        script = FAMILY + "[ $RANK = 0 ] && wait; await rank0; seq 30; printf why; exit 7"
        result = launcher.run("-n", "2", "--kill-after", "0.1", *shell(script), status=7)
        assert result.stderr.splitlines() == [
            "bpsr-run: rank 1 exited with status 7; its last lines were:",
            *(f"    {line}" for line in [*range(22, 31), "why"]),
        ]
        assert not any(map(is_alive, launcher.family()))

    def test_death_by_signal(self, launcher):
        result = launcher.run("-n", "1", *shell("kill -KILL $$"), status=137)
        assert "rank 0 was killed by SIGKILL" in result.stderr

    def test_survivors_get_to_speak_but_not_the_blame(self, launcher):
        script = """
        [ $RANK = 1 ] && mark first && exit 1
        await_death first; sleep 0.5; echo lost a peer >&2; exit 9"""
        result = launcher.run("-n", "2", *shell(script), status=1)
        assert "[0] lost a peer" in result.stderr
        assert "rank 1 exited with status 1, and 1 other process failed with it" in result.stderr

    @pytest.mark.parametrize(
        ("scheduler", "rank_0", "rank_1", "status", "report"),
        [
            ("exit 1", "exit 1", "kill -KILL $$", 137, "rank 1 was killed"),
            ("exit 1", "exit 3", "exit 139", 139, "rank 1 exited with status 139, which stands"),
            ("exit 1", "exit 1", "exit 3", 3, "rank 1 exited with status 3"),
            ("exit 1", "exit 0", "exit 1", 1, "rank 1 exited with status 1"),
            ("kill -TERM $$", "exit 1", "exit 3", 143, "the scheduler was killed by SIGTERM"),
            ("exit 2", "exit 1", "exit 1", 2, "the scheduler exited with status 2"),
            ("exit 1", "exit 0", "exit 0", 1, "the scheduler exited with status 1"),
        ],
    )
    def test_the_root_cause_among_simultaneous_ends(
        self, launcher, tmp_path, scheduler, rank_0, rank_1, status, report
    ):
        launcher.stand_in_daemons(scheduler=f"mark sched; await go; {scheduler}", server="")
        script = f"""mark supervisor $PPID; mark rank$RANK; await go
        if [ $RANK = 0 ]; then {rank_0}; else {rank_1}; fi"""
        process = launcher.start("-n", "2", "-s", "0", *shell(script))
        children = [launcher.marked(name) for name in ("sched", "rank0", "rank1")]
        # While it is stopped, no amount of load can spread the ends out.
        supervisor = launcher.marked("supervisor")
        os.kill(supervisor, signal.SIGSTOP)
        try:
            (tmp_path / "go").write_text("yes")
            wait_until(lambda: not any(map(is_alive, children)))
        finally:
            os.kill(supervisor, signal.SIGCONT)
        result = launcher.finish(process)
        assert result.returncode == status
        assert report in result.stderr

    @pytest.mark.parametrize(
        "error",
        [
            "rank 1 (node, 127.0.0.1, pid 1) aborted the job: ValueError",
            "rank 9 (node, 127.0.0.1, pid $(cat cause)) was lost: its connection closed",
            "operation 3 failed: rank 1's call was refused",
        ],
        ids=["by-rank", "by-process", "refusal"],
    )
    def test_a_follow_on_error_is_not_blamed_though_it_came_first(self, launcher, error):
        """It outranks the cause by its status too, and the cause outlasts the usual 2 seconds."""
        script = f"""
        [ $RANK = 0 ] && await cause && echo "Error: {error}" >&2 && mark follower && exit 134
        mark cause; await_death follower; sleep {2.3 if "aborted" in error else 0.3}; exit 1"""
        result = launcher.run("-n", "2", *shell(script), status=1)
        assert "bpsr-run: rank 1 exited with status 1, and 1 other" in result.stderr

    def test_a_real_rank_that_gives_up_is_blamed_though_it_ends_last(self, launcher, build):
        script = f"""
        [ $RANK = 1 ] || {{ mark rank$RANK; exec {build}/t/system/trainer; }}
        printf 'init\\nabort\\treason=bad batch\\nshutdown\\n' | {build}/t/system/driver
        await_death rank0; await_death rank2; exit 1"""
        result = launcher.run("-n", "3", "-s", "1", *shell(script), status=1)
        assert "bpsr-run: rank 1 exited with status 1" in result.stderr

    def test_a_slow_rank_is_blamed_before_the_daemon_that_it_failed(self, launcher):
        launcher.stand_in_daemons(scheduler="mark sched; exit 1", server="")
        script = "await_death sched; sleep 0.4; exit 1"
        result = launcher.run("-n", "1", "-s", "0", *shell(script), status=1)
        assert "bpsr-run: rank 0 exited" in result.stderr

    @pytest.mark.parametrize(
        ("command", "status", "remedy"),
        [
            ("no-such-trainer", 127, "PATH"),
            ("./plain", 126, "chmod +x"),
            ("./foreign", 127, "#! line"),
        ],
    )
    def test_a_command_that_cannot_run(self, launcher, tmp_path, command, status, remedy):
        (tmp_path / "plain").write_text("true\n")
        (tmp_path / "foreign").write_text("#!/no/such/interpreter\n")
        (tmp_path / "foreign").chmod(0o755)
        result = launcher.run("-n", "3", command, status=status, env={"PATH": "/usr/bin:/bin"})
        (line,) = result.stderr.splitlines()
        assert f'can\'t run "{command}"' in line
        assert remedy in line

    def test_daemons_are_found_on_the_path(self, launcher, tmp_path):
        launcher.stand_in_daemons(scheduler="echo found", server="")
        launcher.program = shutil.move(launcher.program, tmp_path)
        job = ["-n", "1", "-s", "0", "/bin/true"]
        missing = launcher.run(*job, env={"PATH": str(tmp_path)}, status=127)
        assert 'can\'t run "bpsr-sched"' in missing.stderr
        assert launcher.run(*job, env={"PATH": str(tmp_path / "bin")}).stdout == "[sched] found\n"

    def test_too_few_descriptors(self, launcher):
        limited = ["sh", "-c", 'ulimit -n 32; exec "$@"', "sh"]
        result = launcher.run("-n", "40", "sleep", "600", before=limited, status=1)
        assert "ulimit -n" in result.stderr


class TestEnding:
    def start_family(self, launcher, rest="wait", **options):
        process = launcher.start("-n", "2", "--kill-after", "0.1", *shell(FAMILY + rest), **options)
        return process, launcher.family()

    def test_success_leaves_nothing(self, launcher):
        process, family = self.start_family(launcher, "")
        assert launcher.finish(process).returncode == 0
        assert not any(map(is_alive, family))

    @pytest.mark.parametrize("servers", ["0", "1"])
    def test_ranks_that_never_join(self, launcher, servers):
        result = launcher.run("-n", "2", "-s", servers, "true")
        assert "bpsr-run" not in result.stderr
        assert "SIGTERM" not in result.stderr

    def test_idle_daemons_are_ended_quietly(self, launcher):
        idle = "trap 'echo interrupted >&2; exit 1' TERM; mark ${0##*/}; sleep 600 & wait"
        launcher.stand_in_daemons(scheduler=idle, server=idle)
        result = launcher.run("-n", "2", "-s", "1", *shell("await bpsr-sched; await bpsr-server"))
        assert result.stdout == result.stderr == ""
        assert not is_alive(launcher.marked("bpsr-sched"))

    @pytest.mark.parametrize("send", [os.kill, os.killpg])
    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    def test_a_signal_ends_everything(self, launcher, send, number):
        process, family = self.start_family(launcher)
        send(process.pid, number)
        result = launcher.finish(process)
        assert result.returncode == 128 + number
        assert f"ended the job on {number.name}" in result.stderr
        assert not any(map(is_alive, family))

    def test_ranks_get_the_signal_even_if_stopped(self, launcher):
        script = "trap 'echo saved; exit' HUP; mark rank; while :; do sleep 0.01; done"
        process = launcher.start("-n", "1", "--kill-after", "1h", *shell(script))
        os.kill(launcher.marked("rank"), signal.SIGSTOP)
        process.send_signal(signal.SIGHUP)
        assert launcher.finish(process).stdout == "[0] saved\n"

    def test_a_second_signal_kills_at_once(self, launcher):
        script = "trap '' TERM; mark rank; sleep 600"
        process = launcher.start("-n", "1", "--kill-after", "1h", *shell(script))
        rank = launcher.marked("rank")
        wait_until(lambda: process.terminate() or process.poll() is not None)
        assert process.returncode == 143
        assert not is_alive(rank)

    def test_nohup_is_respected(self, launcher, tmp_path):
        process = launcher.start("-n", "1", *shell("mark rank; await go"), before=["nohup"])
        launcher.marked("rank")
        os.killpg(process.pid, signal.SIGHUP)
        (tmp_path / "go").write_text("yes")
        assert launcher.finish(process).returncode == 0

    def test_killing_the_launcher(self, launcher):
        process, family = self.start_family(launcher)
        process.kill()
        wait_until(lambda: not any(map(is_alive, family)))

    def test_killing_its_supervisor(self, launcher):
        process, family = self.start_family(launcher, "mark supervisor$RANK $PPID; wait")
        os.kill(launcher.marked("supervisor0"), signal.SIGKILL)
        assert launcher.finish(process).returncode == 137
        assert not any(map(is_alive, family))

    def test_a_child_left_by_the_shell_is_spared(self, launcher):
        leaving = [*shell('sleep 600 >&- 2>&- & mark bystander $!; exec "$@"'), "sh"]
        launcher.run("-n", "1", "true", before=leaving)
        bystander = launcher.marked("bystander")
        assert is_alive(bystander)
        os.kill(bystander, signal.SIGKILL)

    def test_closing_its_stdout(self, launcher):
        process, family = self.start_family(launcher)
        process.stdout.close()
        assert process.wait(PATIENCE) == 141
        assert not any(map(is_alive, family))

    def test_a_stalled_reader_does_not_block_a_signal(self, launcher):
        reading, writing = os.pipe()
        process, family = self.start_family(launcher, "yes", stdout=writing)
        wait_until(lambda: not select.select([], [writing], [], 0)[1])
        process.terminate()
        assert process.wait(PATIENCE) == 143
        assert not any(map(is_alive, family))
        os.close(reading)
        os.close(writing)

    def test_a_terminal_gives_prompts_input_and_ctrl_c(self, launcher):
        script = "printf 'name? '; read name; echo \"hello $name\"; exec sleep 600"
        keyboard, terminal = pty.openpty()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, keyboard)
            cleanup.callback(os.close, terminal)
            # A session leader takes the first terminal that it opens as its own.
            attach = ["sh", "-c", f'exec "$@" <>{os.ttyname(terminal)} >&0 2>&0', "sh"]
            process = launcher.start("-n", "1", *shell(script), before=attach)
            read_until(keyboard, b"[0] name? ")
            os.write(keyboard, b"Ada\n")
            read_until(keyboard, b"hello Ada")
            os.write(keyboard, b"\x03")
            assert process.wait(PATIENCE) == -signal.SIGINT


class TestBpslaunch:
    @pytest.mark.parametrize(
        ("devices", "count"),
        [("", 1), ("all", 1), ("0,2,5", 3), ("0, 1,", 2), (",".join(["GPU-" + "f" * 300] * 5), 5)],
        ids=["empty", "all", "three", "untidy", "long"],
    )
    def test_one_child_for_each_device(self, bpslaunch, devices, count):
        env = {**ONE_WORKER, "NVIDIA_VISIBLE_DEVICES": devices}
        show = "echo $BYTEPS_LOCAL_RANK/$BYTEPS_LOCAL_SIZE"
        first, *rest = bpslaunch.run(*shell(show), env=env).stdout.splitlines()
        assert first == "BytePS launching worker"
        assert sorted(rest) == [
            *(f"{rank}/{count}" for rank in range(count)),
            *(f"BytePS launcher: joined local rank  {rank}" for rank in range(count)),
        ]

    def test_the_role_selects_it_under_either_name(self, launcher):
        assert launcher.run("true", env=ONE_WORKER).stdout.startswith("BytePS launching worker")

    def test_each_launch_has_its_own_id(self, bpslaunch):
        env = {**TWO_WORKERS, "NVIDIA_VISIBLE_DEVICES": "0,1", "BPSR_LAUNCH_ID": "old"}
        launches = [bpslaunch.environments(env=env) for _ in range(2)]
        (first,), (second,) = [{env["BPSR_LAUNCH_ID"] for env in launch} for launch in launches]
        assert first != second
        assert includes(launches[0][0], DMLC_WORKER_ID=None, PYTHONUNBUFFERED="1")

    def test_a_token_is_invented_only_for_one_machine(self, bpslaunch):
        def token(env):
            return bpslaunch.environments(env=env)[0].get("BPSR_TOKEN")

        assert len(token(ONE_WORKER)) == 32
        assert token({**ONE_WORKER, "BPSR_TOKEN": "mine"}) == "mine"
        assert token(TWO_WORKERS) is None
        assert token({**TWO_WORKERS, **ONE_WORKER, "BYTEPS_FORCE_DISTRIBUTED": "1"}) is None

    @pytest.mark.parametrize(
        ("env", "missing"),
        [
            ({}, "DMLC_ROLE"),
            ({"DMLC_ROLE": "worker"}, "DMLC_NUM_WORKER"),
            ({"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "2"}, "DMLC_PS_ROOT_URI"),
            ({**ONE_WORKER, "BYTEPS_FORCE_DISTRIBUTED": "1"}, "DMLC_PS_ROOT_URI"),
            ({"DMLC_ROLE": "server"}, "DMLC_PS_ROOT_URI"),
        ],
    )
    def test_a_missing_variable_is_an_error(self, bpslaunch, env, missing):
        assert f"The env {missing} is missing" in bpslaunch.run("true", env=env, status=2).stderr

    @pytest.mark.parametrize(
        ("words", "line"),
        [
            (["printf", r"<%s>\n", "a  b; $HOME"], "<a  b; $HOME>"),
            (["echo $BYTEPS_LOCAL_RANK | tr 0 z"], "z"),
            (["COLOUR=deep red", "printenv", "COLOUR"], "deep red"),
            (["./my trainer"], "trained"),
        ],
    )
    def test_forms_of_command(self, bpslaunch, tmp_path, words, line):
        write_program(tmp_path / "my trainer", "echo trained")
        assert bpslaunch.run(*words, env=ONE_WORKER).stdout.splitlines()[1] == line

    def test_a_failure_ends_the_others(self, bpslaunch):
        script = """
        [ $BYTEPS_LOCAL_RANK = 0 ] && mark other && exec sleep 600
        await other; echo out of memory >&2; exit 5"""
        env = {**ONE_WORKER, "NVIDIA_VISIBLE_DEVICES": "0,1"}
        result = bpslaunch.run(*shell(script), env=env, status=5)
        assert result.stderr.endswith(
            "bpslaunch: local rank 1 exited with status 5; its last lines were:\n"
            "    out of memory\n"
        )
        assert not is_alive(bpslaunch.marked("other"))

    @pytest.mark.parametrize(("role", "status"), [("scheduler", 11), ("server", 12)])
    def test_daemon_roles_become_the_daemon(self, launcher, role, status):
        launcher.stand_in_daemons(scheduler="mark me; exit 11", server="mark me; exit 12")
        process = launcher.start("ignored", env={"DMLC_ROLE": role, "DMLC_PS_ROOT_URI": "::1"})
        assert launcher.finish(process).returncode == status
        assert launcher.marked("me") == process.pid

    @pytest.mark.parametrize("role", ["scheduler", "server"])
    def test_one_worker_needs_no_daemon_unless_forced(self, launcher, role):
        launcher.stand_in_daemons(scheduler="exit 11", server="exit 11")
        env = {**ONE_WORKER, "DMLC_ROLE": role}
        assert f"needs no {role}" in launcher.run(env=env).stderr
        forced = {"BYTEPS_FORCE_DISTRIBUTED": "1", "DMLC_PS_ROOT_URI": "127.0.0.1"}
        launcher.run(env={**env, **forced}, status=11)


class TestGdb:
    @pytest.fixture
    def trainer(self, tmp_path):
        """A script that starts a program, which crashes unless it is given an exit status."""
        if not shutil.which("gdb") or not shutil.which("cc"):
            pytest.skip("needs gdb and cc")
        probe = ["gdb", "--batch", "--nx", "--return-child-result", "-ex", "run", "/bin/true"]
        if subprocess.run(probe, capture_output=True, check=False).returncode != 0:
            pytest.skip("gdb may not trace processes here")
        source = """#include <stdlib.h>
        static int backward_pass(volatile int *gradient) { return *gradient; }
        int main(int argc, char **argv) { return argc > 1 ? atoi(argv[1]) : backward_pass(0); }"""
        compile_it = ["cc", "-g", "-x", "c", "-", "-o", tmp_path / "trainer"]
        subprocess.run(compile_it, input=source, text=True, check=True)
        script = 'ulimit -c 0; echo "$(echo start | cat)"; ./trainer "$@"; exit $?'
        write_program(tmp_path / "train.sh", script)

    @pytest.mark.usefixtures("trainer")
    def test_a_backtrace_from_behind_a_script(self, bpslaunch):
        result = bpslaunch.run("./train.sh", env=UNDER_GDB, status=139)
        assert "SIGSEGV" in result.stderr
        assert "in backward_pass" in result.stderr
        assert result.stdout == "BytePS launching worker\nstart\n"

    @pytest.mark.usefixtures("trainer")
    @pytest.mark.parametrize("status", [0, 3])
    def test_the_status_is_kept(self, bpslaunch, status):
        result = bpslaunch.run("./train.sh", str(status), env=UNDER_GDB, status=status)
        assert "backward_pass" not in result.stderr

    def test_gdb_is_missing(self, bpslaunch, tmp_path):
        env = {**UNDER_GDB, "PATH": str(tmp_path)}
        assert "can't run gdb" in bpslaunch.run("/bin/true", env=env, status=127).stderr
