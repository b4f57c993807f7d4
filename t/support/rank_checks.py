"""For scripts that torchrun starts on ranks that each pass for a machine."""

import os
import pathlib
import sys
import traceback

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ.update(
    DMLC_NUM_WORKER=str(SIZE),
    DMLC_WORKER_ID=str(RANK),
    BYTEPS_LOCAL_SIZE="1",
    BYTEPS_LOCAL_RANK="0",
)


def values(shape, *key):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(key) % 2**32))


def run_checks(namespace, backend="gloo"):
    """Records each one's outcome in the folder that is the script's argument."""
    dist.init_process_group(backend)
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            try:
                check()
                outcome = "passed"
            except Exception:
                outcome = traceback.format_exc()
            pathlib.Path(sys.argv[1], f"{name}.{RANK}").write_text(outcome)
    dist.destroy_process_group()
