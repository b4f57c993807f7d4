"""The torch.distributed backend "bpsr"."""

import torch.distributed as dist

NAME = "bpsr"


def register() -> None:
    """Makes init_process_group("bpsr") work. Calling it again does nothing."""
    # Some builds of torch have no distributed package, and the rest of bpsr.torch needs none.
    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    if hasattr(dist, "BackendBase"):
        from ._dispatched import create
    else:
        from ._adapter import create

    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
