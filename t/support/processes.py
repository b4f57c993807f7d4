"""How every suite starts the processes of a job, reads their output and ends them."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
import time

# Only a hang takes this long.
DEADLINE_SECONDS = 60
NEEDED_TO_RUN = re.compile(r"PATH|LD_LIBRARY_PATH|[A-Z]+SAN_(OPTIONS|SYMBOLIZER_PATH)")


def wait_until(condition, what, seconds=DEADLINE_SECONDS):
    """Gives the condition's first true value."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still waiting for {what}"
        time.sleep(0.002 if waited < 5 else 0.02)
    return result


def wait_for_success(processes, seconds=DEADLINE_SECONDS):
    """Fails as soon as one of them does, for the others may wait for it."""

    def have_ended():
        statuses = {each.name: each.process.poll() for each in processes}
        assert not any(statuses.values()), statuses
        return None not in statuses.values()

    wait_until(have_ended, "the job", seconds)


class Log:
    """An output stream. It is a file, so no writer ever waits for the test to read."""

    def __init__(self):
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self._bytes = b""

    def read(self):
        if not self.file.closed:
            descriptor = self.file.fileno()
            self._bytes = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        return self._bytes

    def close(self):
        self.read()
        self.file.close()


class Process:
    """Its input is a pipe and its output is kept, unless the options for Popen say otherwise.

    With polite, close sends SIGTERM first: a killed torchrun would leave its ranks running.
    """

    def __init__(self, name, command, environment, folder, polite=False, **options):
        self.name = name
        self.killed = False
        self._polite = polite
        self._out, self._err = Log(), Log()
        streams = {"stdin": subprocess.PIPE, "stdout": self._out.file, "stderr": self._err.file}
        self.process = subprocess.Popen(command, env=environment, cwd=folder, **(streams | options))
        self.pid = self.process.pid

    def printed(self):
        """Its standard output so far."""
        return self._out.read().decode(errors="replace")

    def said(self):
        """Its standard error so far."""
        return self._err.read().decode(errors="replace")

    def wait_to_say(self, pattern):
        wait_until(lambda: re.search(pattern, self.said()), f"{self.name} to say {pattern!r}")

    def end_input(self):
        if self.process.stdin is not None:
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()
            self.process.stdin = None

    def finish(self, status=0, seconds=DEADLINE_SECONDS, errors="strict"):
        """Ends its input, waits, and asserts the status unless that is None.

        Gives a CompletedProcess, with the output decoded from UTF-8 under errors.
        """
        self.end_input()
        piped = self.process.communicate(timeout=seconds)
        self._release()
        out, err = (
            (data or log.read()).decode(errors=errors)
            for data, log in zip(piped, (self._out, self._err), strict=True)
        )
        ended = self.process.returncode
        assert status in (None, ended), f"{self.name} exited with {ended}:\n{out}{err}"
        return subprocess.CompletedProcess(self.process.args, ended, out, err)

    def kill(self):
        if self.process.poll() is None:
            self.killed = True
            self.process.kill()
            self.process.wait()

    def close(self):
        if self._polite:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(DEADLINE_SECONDS)
        self.kill()
        self._release()

    def _release(self):
        self.end_input()
        for stream in filter(None, [self.process.stdout, self.process.stderr]):
            stream.close()
        self._out.close()
        self._err.close()


class Processes(contextlib.AbstractContextManager):
    """Processes that run in one folder, and end with the block.

    Each has this process's environment, then settings, then its own env, where None unsets. With
    bare, it inherits only what a program needs to run at all.
    """

    def __init__(self, folder=None, bare=False):
        self.folder = folder
        self.settings = {}
        self.nodes = []
        self._bare = bare
        self._stack = contextlib.ExitStack()

    def reserve_port(self, host="127.0.0.1"):
        """A port that stays bound, so that nobody else is given it, yet that bpsr can listen on."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        holder = self._stack.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        return holder.getsockname()[1]

    def use_scheduler(self, machines=None, servers=None, host="127.0.0.1", port=None):
        """Sets the variables of a job that meets at a bpsr-sched."""
        self.settings |= {
            "DMLC_PS_ROOT_URI": host,
            "DMLC_PS_ROOT_PORT": port or self.reserve_port(host),
            "DMLC_NUM_WORKER": machines,
            "DMLC_NUM_SERVER": servers,
        }

    def spawn(self, *command, env=None, role=None, kind=Process, **options):
        """Gives a kind of Process, made with the options. Reports call it by its role."""
        kept = {k: v for k, v in os.environ.items() if not self._bare or NEEDED_TO_RUN.fullmatch(k)}
        variables = kept | self.settings | (env or {})
        environment = {name: str(value) for name, value in variables.items() if value is not None}
        words = [str(word) for word in command]
        name = f"{len(self.nodes)}-{role or os.path.basename(words[0])}"
        self.nodes.append(kind(name, words, environment, self.folder, **options))
        return self.nodes[-1]

    def close(self):
        """Ends what still runs, and prints all output, which pytest shows after a failure."""
        with self._stack:
            for node in self.nodes:
                node.close()
                output, status = node.printed() + node.said(), node.process.returncode
                if output or status != 0:
                    print(f"---- {node.name}, pid {node.pid}, status {status}\n{output}", end="")

    def __exit__(self, *_):
        self.close()


def run(
    *command, status=0, seconds=DEADLINE_SECONDS, errors="strict", cwd=None, bare=False, **options
):
    """One process, such as a launcher, from spawn to finish."""
    with Processes(cwd, bare) as processes:
        return processes.spawn(*command, polite=True, **options).finish(status, seconds, errors)
