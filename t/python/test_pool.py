"""torch.distributed jobs that share a scheduler which persists."""

import concurrent.futures
import os
import socket
import subprocess

import pytest
from warm import run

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
def test_two_teams_with_the_same_variables_each_get_their_own_sum(torch_python, bpsr_run, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(RANK)
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        pool = {"DMLC_PS_ROOT_URI": f"127.0.0.1:{reserved.getsockname()[1]}"}
        pool["BYTEPS_FORCE_DISTRIBUTED"] = "1"
        command = [bpsr_run.with_name("bpsr-sched"), "--persist"]
        with (
            concurrent.futures.ThreadPoolExecutor(4) as threads,
            subprocess.Popen(command, env=os.environ | pool, stderr=subprocess.PIPE) as scheduler,
        ):
            try:
                places = ["00", "11", "01", "10"]
                ranks = [
                    threads.submit(run, tmp_path, [torch_python, script, *place], **pool)
                    for place in places
                ]
                sums = [rank.result().rpartition("sum ")[2].split()[0] for rank in ranks]
            finally:
                scheduler.kill()
            assert sums == ["2", "200", "2", "200"]
            assert scheduler.stderr.read().count(b'serving job "torch-') >= 2
