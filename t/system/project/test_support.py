"""What the other tests trust: facts can't fit the wrong node, and no process outlives its block."""

import os
import sys

import pytest
from facts import about, check_names
from processes import Processes, run, wait_for_success


@pytest.mark.parametrize(
    "message",
    [
        "rank 2 was lost; reported by rank 1",
        "rank 1 says that rank 2 was lost",
        "rank 1 says that the scheduler was lost",
        "rank 12 was lost",
    ],
)
def test_a_fact_about_another_node_does_not_fit(message):
    check_names("rank 1 (node7, 10.0.0.2, pid 34) was lost", about("rank 1", "lost"))
    with pytest.raises(AssertionError):
        check_names(message, about("rank 1", "lost"))


def test_a_wrong_status_fails_with_the_output():
    with pytest.raises(AssertionError, match="exited with 3:\n.*why"):
        run(sys.executable, "-c", "print('why'); exit(3)")


def test_the_first_failure_ends_the_wait_and_the_block_ends_the_rest():
    with pytest.raises(AssertionError, match="false"), Processes() as processes:
        wait_for_success([sleeper := processes.spawn("sleep", 600), processes.spawn("false")])
    with pytest.raises(ProcessLookupError):
        os.kill(sleeper.pid, 0)
