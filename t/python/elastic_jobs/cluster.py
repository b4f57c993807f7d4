"""Daemons on loopback, and ranks that run a function of this package and tell the test its news."""

import multiprocessing
import pathlib
import pickle

from processes import Process, Processes

DEADLINE_SECONDS = 120
MAIN = pathlib.Path(__file__).with_name("main.py")


class Rank(Process):
    def __init__(self, *arguments):
        self._news, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            super().__init__(*arguments, stdout=theirs.fileno())

    def news(self):
        assert self._news.poll(DEADLINE_SECONDS), f"{self.name} is stuck"
        return self._news.recv()

    def close(self):
        super().close()
        self._news.close()


class Cluster(Processes):
    def __init__(self, folder, programs, python):
        super().__init__(folder)
        self._programs, self._python = programs, python
        self.settings |= {"BPSR_PEER_TIMEOUT": 100, "OMP_NUM_THREADS": 1}
        self.use_scheduler()

    def add_daemon(self, program, *flags):
        return self.spawn(self._programs / program, *flags)

    def add_rank(self, function, *arguments, **variables):
        """It calls function(tell, *arguments)."""
        call = pickle.dumps((function, arguments)).hex()
        return self.spawn(self._python, MAIN, call, env=variables, role="rank", kind=Rank)

    def add_machine(self, function, machine, *arguments):
        return self.add_rank(function, machine, *arguments, DMLC_WORKER_ID=machine)
