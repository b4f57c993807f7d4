"""Threads for work that may wait for an operation, which the job's own thread must not do.

No task queues behind another, since the first may be waiting for the second.
"""

import os
import queue
import threading
import traceback
from collections.abc import Callable

from ... import _ending
from .. import _streams

_tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
_idle = threading.Semaphore(0)
_threads: list[threading.Thread] = []
_stopped = False


def _serve() -> None:
    while task := _tasks.get():
        try:
            _streams.adopt_gpu()
            task()
        except Exception:
            traceback.print_exc()
        # It holds tensors.
        del task
        _idle.release()


def run(task: Callable[[], object]) -> None:
    if not _stopped and not _idle.acquire(blocking=False):
        thread = threading.Thread(target=_serve, name="bpsr.torch", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # Python 3.12 starts no thread at exit, when operations only fail and nothing waits.
            task()
            return
        _threads.append(thread)
    if _stopped:
        task()
    else:
        _tasks.put(task)


def _forget() -> None:
    global _tasks, _idle
    _tasks, _idle = queue.SimpleQueue(), threading.Semaphore(0)
    _threads.clear()


os.register_at_fork(after_in_child=_forget)


def _stop() -> None:
    """A daemon thread that is inside torch when Python ends aborts the process."""
    global _stopped
    _stopped = True
    for _ in _threads:
        _tasks.put(None)
    for thread in _threads:
        thread.join()


# Leaving fails whatever the tasks are waiting for.
_ending.after_leaving.append(_stop)
