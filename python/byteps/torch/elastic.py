"""Horovod's elastic training, which bpsr doesn't have. Using any name here says so."""

from bpsr.torch.training.absent import refuse_elastic

__getattr__ = refuse_elastic
