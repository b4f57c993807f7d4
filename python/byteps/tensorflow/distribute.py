"""BytePS's strategy for tf.distribute."""

from bpsr.tensorflow.strategy import MirroredStrategy

__all__ = ["MirroredStrategy"]
