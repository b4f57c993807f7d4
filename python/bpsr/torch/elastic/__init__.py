"""Horovod Elastic's calls for PyTorch."""

from ...elastic import State, run
from ._sampler import ElasticSampler
from ._state import TorchState

ObjectState = State

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
