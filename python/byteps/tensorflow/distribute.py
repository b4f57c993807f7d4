"""BytePS's strategy for tf.distribute."""

from bpsr._tensorflow.strategy import MirroredStrategy

__all__ = ["MirroredStrategy"]
