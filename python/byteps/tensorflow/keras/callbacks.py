"""byteps.keras.callbacks under its other name."""

from ...keras.callbacks import *  # noqa: F403
