"""Daemons, and ranks that are forked from one import of torch."""

import multiprocessing
import os
import socket
import subprocess

from . import ranks

DEADLINE_SECONDS = 120
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "torch.distributed.run", "byteps.torch"])


class Rank:
    def __init__(self, function, variables, arguments):
        self._pipe, theirs = FORKS.Pipe(duplex=False)
        self.process = FORKS.Process(
            target=ranks.enter, args=(function, variables, theirs, arguments)
        )
        self.process.start()
        theirs.close()

    def news(self):
        assert self._pipe.poll(DEADLINE_SECONDS), "the rank is stuck"
        return self._pipe.recv()

    def exit_status(self):
        self.process.join(DEADLINE_SECONDS)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()


class Cluster:
    """Processes on loopback, which end with the test."""

    def __init__(self, stack, programs):
        self._stack, self._programs = stack, programs
        self.variables = os.environ | {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(self.reserve_port()),
            "BPSR_PEER_TIMEOUT": "100",
            "OMP_NUM_THREADS": "1",
        }

    def reserve_port(self):
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def start(self, program, *arguments, **options):
        command = [self._programs / program, *arguments]
        process = subprocess.Popen(command, env=self.variables, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def fork(self, function, *arguments, **variables):
        rank = Rank(function, self.variables | {k: str(v) for k, v in variables.items()}, arguments)
        self._stack.callback(rank.kill)
        return rank

    def fork_machine(self, function, machine, *arguments):
        return self.fork(function, machine, *arguments, DMLC_WORKER_ID=machine)
