"""bpslaunch, and running children under gdb."""

import shutil
import subprocess

import pytest
from launching import ONE_WORKER, TWO_WORKERS, UNDER_GDB, includes, is_alive, shell, write_program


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
        process.finish(status)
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
        source = """#include <pthread.h>
        #include <stdlib.h>
        static int backward_pass(volatile int *gradient) { return *gradient; }
        static void *train(void *text) { exit(text ? atoi(text) : backward_pass(0)); }
        int main(int argc, char **argv) {
            pthread_t thread;
            return pthread_create(&thread, 0, train, argv[1]) || pthread_join(thread, 0);
        }"""
        compile_it = ["cc", "-g", "-pthread", "-x", "c", "-", "-o", tmp_path / "trainer"]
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
