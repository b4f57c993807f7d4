"""bpsr for PyTorch. Importing this registers the torch.distributed backend "bpsr"."""

from .backend import register

__all__ = ["register"]

register()
