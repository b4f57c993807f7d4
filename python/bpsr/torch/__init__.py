"""bpsr for PyTorch. Importing this registers the torch.distributed backend "bpsr"."""
