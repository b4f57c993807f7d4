"""The torch.distributed backend "bpsr"."""

import torch.distributed as dist

NAME = "bpsr"


def register() -> None:
    """Makes init_process_group("bpsr") work. Calling it again does nothing."""
    # Some builds of torch have no distributed package, and the rest of bpsr.torch needs none.
    if dist.is_available() and NAME not in dist.Backend.backend_list:
        from ._group import ProcessGroup

        dist.Backend.register_backend(
            NAME, ProcessGroup, extended_api=True, devices=["cpu", "cuda"]
        )
