"""torch.distributed jobs that share a scheduler which persists."""

import re

import pytest

RANK = """
import sys
import bpsr.torch, torch, torch.distributed as dist
team, rank = map(int, sys.argv[1:])
dist.init_process_group("bpsr", store=dist.FileStore(f"store-{team}"), rank=rank, world_size=2)
total = torch.tensor([100 ** team])
dist.all_reduce(total)
print("sum", total.item())
dist.destroy_process_group()
"""


@pytest.mark.timeout(300)
def test_two_teams_with_the_same_variables_each_get_their_own_sum(
    processes, torch_python, bpsr_run, tmp_path
):
    script = tmp_path / "rank.py"
    script.write_text(RANK)
    processes.settings |= {
        "DMLC_PS_ROOT_URI": f"127.0.0.1:{processes.reserve_port()}",
        "BYTEPS_FORCE_DISTRIBUTED": 1,
    }
    scheduler = processes.spawn(bpsr_run.with_name("bpsr-sched"), "--persist")
    ranks = [processes.spawn(torch_python, script, *place) for place in ["00", "11", "01", "10"]]
    sums = [rank.finish(seconds=None).stdout for rank in ranks]
    assert sums == ["sum 2\n", "sum 200\n"] * 2
    assert len(set(re.findall(r'job "(torch-.*?)"', scheduler.said()))) >= 2
