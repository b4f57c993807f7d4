"""Horovod's names for what bpsr doesn't have."""

import warnings
from typing import NoReturn


def _never(verbose: bool = False) -> bool:
    """bpsr uses none of Horovod's back ends."""
    return False


nccl_built = mpi_built = gloo_built = ddl_built = ccl_built = cuda_built = rocm_built = _never
mpi_enabled = gloo_enabled = mpi_threads_supported = _never


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    warnings.warn(
        f"bpsr has no timeline, so {file_path} won't be written; use torch.profiler", stacklevel=2
    )


def stop_timeline() -> None:
    pass


def refuse_elastic(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise NotImplementedError(
        f"bpsr has no elastic training, so no elastic.{name}; save checkpoints, and let "
        "torchrun --max-restarts start the job again"
    )
