"""Compiled DDP, and FSDP2 with tensor parallelism. The script runs once, for all of its checks."""

import pytest
from test_backend import assert_passed, each_check, outcomes_of

pytestmark = pytest.mark.timeout(600)
parallel = outcomes_of("parallel.py")


@each_check("parallel.py")
def test_training_matches_gloo_and_one_process(parallel, check):
    assert_passed(parallel, check, 4)
