"""bpsr-run: what children are given, what comes back, and how jobs end."""

import contextlib
import errno
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from facts import about, check_names
from launching import FAMILY, includes, is_alive, read_until, shell
from processes import DEADLINE_SECONDS, wait_until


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
            ("-np 2 true", "write -n"),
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
        jobs = [launcher.environments("-n", "2", env={"BPSR_JOB_ID": "old"}) for _ in range(2)]
        (first,), (second,) = [{env[variable] for env in job} for job in jobs]
        assert first != second
        assert len(first) == 32

    def test_the_users_token_is_kept(self, launcher, tmp_path):
        (tmp_path / "token").write_text("mine")
        for given in ({"BPSR_TOKEN": "mine"}, {"BPSR_TOKEN_FILE": "token"}):
            (env,) = launcher.environments("-n", "1", env=given)
            assert {name: env[name] for name in env if "BPSR_TOKEN" in name} == given

    def test_another_jobs_variables_are_cleared(self, launcher):
        stale = {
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

    def test_without_a_count_or_a_role_it_doesnt_train_apart_from_other_machines(self, launcher):
        env = {"DMLC_NUM_WORKER": "2", "CUDA_VISIBLE_DEVICES": "0,1"}
        assert "DMLC_NUM_WORKER is 2" in launcher.run("true", env=env, status=2).stderr

    def test_without_a_count_another_launchers_processes_dont_train_apart(self, launcher):
        env = {
            "OMPI_COMM_WORLD_RANK": "0",
            "OMPI_COMM_WORLD_SIZE": "2",
            "CUDA_VISIBLE_DEVICES": "0",
        }
        assert "has started 2 of these" in launcher.run("true", env=env, status=2).stderr
        assert len(launcher.environments("-n", "1", env=env)) == 1

    def test_printing_the_settings_refuses_one_that_only_ranks_read(self, launcher):
        ended = launcher.run("--print-config", env={"BPSR_OP_TIMEOUT": "soon"}, status=2)
        assert 'BPSR_OP_TIMEOUT is "soon"' in ended.stderr

    def test_a_count_may_end_as_a_line_of_dos_does(self, launcher):
        assert len(launcher.environments("-n", "2\r")) == 2

    def test_the_schedulers_port_is_held_for_it(self, launcher):
        launcher.stand_in_daemons(scheduler="", server="")
        launcher.start("-n", "1", "-s", "0", *shell("mark port $DMLC_PS_ROOT_PORT; sleep 600"))
        address = ("127.0.0.1", launcher.marked("port"))
        with socket.socket() as other, pytest.raises(OSError, match=str(errno.EADDRINUSE)):
            other.bind(address)
        socket.create_server(address).close()

    def test_only_rank_0_gets_stdin(self, launcher):
        script = "[ $RANK = 0 ] && await read; cat; mark read"
        started = launcher.start("-n", "2", *shell(script), stdin=subprocess.PIPE)
        started.process.stdin.write(b"hello\n")
        assert started.finish().stdout == "[0] hello\n"

    @pytest.mark.parametrize("variable", ["DMLC_PS_ROOT_URI=node0", "DMLC_NUM_WORKER=2"])
    def test_ranks_that_would_train_apart_are_warned(self, launcher, variable):
        result = launcher.run("-n", "2", "true", before=["env", variable])
        check_names(result.stderr, f"{variable.partition('=')[0]} .*ignored")

    def test_an_elastic_job_needs_its_scheduler(self, launcher):
        result = launcher.run("-n", "2", "true", before=["env", "BPSR_MIN_SIZE=1"], status=2)
        assert "add -s 0" in result.stderr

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
        started = launcher.start("-n", "2", *shell(script))
        assert read_until(started.process.stdout.fileno(), b"10%") == b"\r[0] 10%"
        (tmp_path / "shown").write_text("yes")
        assert read_until(started.process.stdout.fileno(), b"news\n") == b"\n[1] news\n"
        (tmp_path / "again").write_text("yes")
        assert started.finish().stdout == "[0] 20%\n"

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
        check_names(result.stderr, about("rank 0", "SIGKILL"))

    def test_survivors_get_to_speak_but_not_the_blame(self, launcher):
        script = """
        [ $RANK = 1 ] && mark first && exit 1
        await_death first; sleep 0.5; echo lost a peer >&2; exit 9"""
        result = launcher.run("-n", "2", *shell(script), status=1)
        assert "[0] lost a peer" in result.stderr
        check_names(result.stderr, about("rank 1", r"status 1\D+1 other"))

    @pytest.mark.parametrize(
        ("scheduler", "rank_0", "rank_1", "status", "report"),
        [
            ("exit 1", "exit 1", "kill -KILL $$", 137, about("rank 1", "SIGKILL")),
            ("exit 1", "exit 3", "exit 139", 139, about("rank 1", r"status 139\D*SIGSEGV")),
            ("exit 1", "exit 1", "exit 3", 3, about("rank 1", "status 3")),
            ("exit 1", "exit 0", "exit 1", 1, about("rank 1", "status 1")),
            ("kill -TERM $$", "exit 1", "exit 3", 143, about("the scheduler", "SIGTERM")),
            ("exit 2", "exit 1", "exit 1", 2, about("the scheduler", "status 2")),
            ("exit 1", "exit 0", "exit 0", 1, about("the scheduler", "status 1")),
        ],
    )
    def test_the_root_cause_among_simultaneous_ends(
        self, launcher, tmp_path, scheduler, rank_0, rank_1, status, report
    ):
        launcher.stand_in_daemons(scheduler=f"mark sched; await go; {scheduler}", server="")
        script = f"""mark supervisor $PPID; mark rank$RANK; await go
        if [ $RANK = 0 ]; then {rank_0}; else {rank_1}; fi"""
        started = launcher.start("-n", "2", "-s", "0", *shell(script))
        children = [launcher.marked(name) for name in ("sched", "rank0", "rank1")]
        # While it is stopped, no amount of load can spread the ends out.
        supervisor = launcher.marked("supervisor")
        os.kill(supervisor, signal.SIGSTOP)
        try:
            (tmp_path / "go").write_text("yes")
            wait_until(lambda: not any(map(is_alive, children)), "their ends")
        finally:
            os.kill(supervisor, signal.SIGCONT)
        result = started.finish(status)
        check_names(result.stderr, report)

    @pytest.mark.parametrize(
        ("misdeed", "seconds"),
        [
            (r"abort\treason=bad batch\nshutdown", 2.3),
            (r"exit\tstatus=5", 0.3),
            ("shutdown", 0.3),
            (r"push_pull\ttype=3\trule=1\tcount=1\tnull=1\nstart", 0.3),
        ],
        ids=["abort", "exit", "leaving", "refusal"],
    )
    def test_a_follower_is_not_blamed_though_it_came_first(self, launcher, build, misdeed, seconds):
        """It prints nothing, its status outranks the cause's, and the cause may outlast the usual
        2 seconds."""
        script = f"""
        drive() {{ printf "init\\n$1\\n" | {build}/t/system/driver > /dev/null 2>&1; }}
        [ $RANK = 0 ] && {{ drive 'barrier\\nstart\\nwait\\tcount=1'; mark follower; exit 134; }}
        drive '{misdeed}'; await_death follower; sleep {seconds}; exit 1"""
        result = launcher.run("-n", "2", *shell(script), status=1)
        check_names(result.stderr, about("bpsr-run: rank 1", r"status 1\D+1 other"))

    def test_a_line_that_only_quotes_an_error_accuses_nobody(self, launcher):
        script = """
        [ $RANK = 1 ] && await_death first && exit 1
        echo "rank 1 (node, 127.0.0.1, pid 1) aborted the job"; mark first; exit 3"""
        result = launcher.run("-n", "2", *shell(script), status=3)
        assert "bpsr-run: rank 0 exited" in result.stderr

    def test_a_rank_that_was_waited_for_in_vain_is_named(self, launcher, build):
        script = f"""
        if [ $RANK = 1 ]; then
            {{ echo init; await_death waiter; }} | {build}/t/system/driver; exit 0
        fi
        printf 'init\\nbarrier\\ttimeout_ms=100\\nstart\\nwait\\tcount=1\\nabort\\nshutdown\\n' |
            {build}/t/system/driver > /dev/null
        mark waiter; exit 4"""
        result = launcher.run("-n", "2", *shell(script), status=4)
        assert "the cause lies with rank 1" in result.stderr

    def test_a_server_that_fails_is_blamed_though_its_status_is_the_usual(self, launcher, build):
        command = ["-n", "2", "-s", "1", build / "t/system/trainer"]
        too_little = ["env", "BPSR_EMBED_SERVER=0", "BPSR_SERVER_MEMORY=1"]
        result = launcher.run(*command, before=too_little, status=1)
        assert "bpsr-run: server 0 exited with status 1" in result.stderr

    def test_a_real_rank_that_gives_up_is_blamed_though_it_ends_last(self, launcher, build):
        script = f"""
        [ $RANK = 1 ] || {{ mark rank$RANK; exec {build}/t/system/trainer; }}
        printf 'init\\nabort\\treason=bad batch\\nshutdown\\n' | {build}/t/system/driver
        await_death rank0; await_death rank2; exit 1"""
        result = launcher.run("-n", "3", "-s", "1", *shell(script), status=1)
        check_names(result.stderr, about("bpsr-run: rank 1", "status 1"))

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
        started = launcher.start("-n", "2", "--kill-after", "0.1", *shell(FAMILY + rest), **options)
        return started, launcher.family()

    def test_success_leaves_nothing(self, launcher):
        started, family = self.start_family(launcher, "")
        started.finish()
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
        started, family = self.start_family(launcher)
        send(started.pid, number)
        result = started.finish(128 + number)
        check_names(result.stderr, f"bpsr-run: .*{number.name}")
        assert not any(map(is_alive, family))

    def test_ranks_get_the_signal_even_if_stopped(self, launcher):
        script = "trap 'echo saved; exit' HUP; mark rank; while :; do sleep 0.01; done"
        started = launcher.start("-n", "1", "--kill-after", "1h", *shell(script))
        os.kill(launcher.marked("rank"), signal.SIGSTOP)
        started.process.send_signal(signal.SIGHUP)
        assert started.finish(128 + signal.SIGHUP).stdout == "[0] saved\n"

    def test_a_second_signal_kills_at_once(self, launcher):
        script = "trap '' TERM; mark rank; sleep 600"
        started = launcher.start("-n", "1", "--kill-after", "1h", *shell(script))
        rank = launcher.marked("rank")
        wait_until(
            lambda: started.process.terminate() or started.process.poll() is not None, "its end"
        )
        assert started.process.returncode == 143
        assert not is_alive(rank)

    def test_nohup_is_respected(self, launcher, tmp_path):
        started = launcher.start("-n", "1", *shell("mark rank; await go"), before=["nohup"])
        launcher.marked("rank")
        os.killpg(started.pid, signal.SIGHUP)
        (tmp_path / "go").write_text("yes")
        started.finish()

    def test_killing_the_launcher(self, launcher):
        started, family = self.start_family(launcher)
        started.kill()
        wait_until(lambda: not any(map(is_alive, family)), "their ends")

    def test_killing_its_supervisor(self, launcher):
        started, family = self.start_family(launcher, "mark supervisor$RANK $PPID; wait")
        os.kill(launcher.marked("supervisor0"), signal.SIGKILL)
        started.finish(137)
        assert not any(map(is_alive, family))

    def test_a_child_left_by_the_shell_is_spared(self, launcher):
        leaving = [*shell('sleep 600 >&- 2>&- & mark bystander $!; exec "$@"'), "sh"]
        launcher.run("-n", "1", "true", before=leaving)
        bystander = launcher.marked("bystander")
        assert is_alive(bystander)
        os.kill(bystander, signal.SIGKILL)

    def test_closing_its_stdout(self, launcher):
        started, family = self.start_family(launcher)
        started.process.stdout.close()
        assert started.process.wait(DEADLINE_SECONDS) == 141
        assert not any(map(is_alive, family))

    def test_a_stalled_reader_does_not_block_a_signal(self, launcher):
        reading, writing = os.pipe()
        started, family = self.start_family(launcher, "yes", stdout=writing)
        wait_until(lambda: not select.select([], [writing], [], 0)[1], "a full pipe")
        started.process.terminate()
        assert started.process.wait(DEADLINE_SECONDS) == 143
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
            started = launcher.start("-n", "1", *shell(script), before=attach)
            read_until(keyboard, b"[0] name? ")
            os.write(keyboard, b"Ada\n")
            read_until(keyboard, b"hello Ada")
            os.write(keyboard, b"\x03")
            assert started.process.wait(DEADLINE_SECONDS) == -signal.SIGINT
