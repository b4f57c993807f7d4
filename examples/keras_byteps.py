"""Trains a small classifier with Model.fit.

bpsr-run -n 4 python examples/keras_byteps.py
"""

import byteps.keras as bps
import keras
import numpy as np

bps.init()

# A made-up rule that all ranks share, and each rank's own samples of it.
rule = np.random.default_rng(0).normal(size=(20, 4))
inputs = np.random.default_rng(1 + bps.rank()).normal(size=(1024, 20))
labels = (inputs @ rule).argmax(axis=1)

model = keras.Sequential([keras.Input([20]), keras.layers.Dense(64, "relu"), keras.layers.Dense(4)])
model.compile(
    bps.DistributedOptimizer(keras.optimizers.SGD(0.05 * bps.size(), momentum=0.9)),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)
callbacks = [
    bps.callbacks.BroadcastGlobalVariablesCallback(0),
    bps.callbacks.MetricAverageCallback(),
    bps.callbacks.LearningRateWarmupCallback(warmup_epochs=2),
]
history = model.fit(inputs, labels, batch_size=64, epochs=5, callbacks=callbacks, verbose=0)
if bps.rank() == 0:
    for epoch, loss in enumerate(history.history["loss"]):
        print(f"epoch {epoch}: loss {loss:.4f}")
