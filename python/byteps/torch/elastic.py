"""Training that outlives its workers and servers, as in Horovod Elastic."""

from bpsr.torch.elastic import ElasticSampler, ObjectState, State, TorchState, run

from ..common.exceptions import HorovodInternalError

__all__ = ["ElasticSampler", "HorovodInternalError", "ObjectState", "State", "TorchState", "run"]
