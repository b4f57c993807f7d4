"""byteps.keras under its other name, since tf.keras is Keras 3."""

from ...keras import *  # noqa: F403
