"""Training that outlives its workers and servers, as in Horovod Elastic."""

from bpsr.torch.elastic import ElasticSampler, ObjectState, State, TorchState, run

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
