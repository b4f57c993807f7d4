"""Horovod's names for what a build has, and for what bpsr doesn't."""

import warnings

from ..._native import call


def _never(verbose: bool = False) -> bool:
    """bpsr doesn't use this back end of Horovod's."""
    return False


def cuda_built(verbose: bool = False) -> bool:
    return bool(call["built_with"](b"cuda"))


def nccl_built(verbose: bool = False) -> bool:
    return bool(call["built_with"](b"nccl"))


mpi_built = gloo_built = ddl_built = ccl_built = rocm_built = _never
mpi_enabled = gloo_enabled = mpi_threads_supported = _never


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    warnings.warn(
        f"bpsr's timeline can't be started now, so {file_path} won't be written; set "
        "BYTEPS_TRACE_ON=1 before init(), as bpsr-env(7) describes",
        stacklevel=2,
    )


def stop_timeline() -> None:
    pass
