"""Fits a linear model with a gradient tape, inside tf.function.

bpsr-run -n 4 python examples/tensorflow_byteps.py
"""

import byteps.tensorflow as bps
import tensorflow as tf

bps.init()

# A made-up rule that all ranks share, and each rank's own samples of it.
rule = tf.random.stateless_normal([20, 4], seed=[0, 0])
inputs = tf.random.stateless_normal([256, 20], seed=[1, bps.rank()])
targets = inputs @ rule

weights = tf.Variable(tf.random.normal([20, 4]))
optimizer = tf.keras.optimizers.SGD(0.2, momentum=0.5)
bps.broadcast_variables([weights], root_rank=0)


def step() -> tf.Tensor:
    with bps.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = tf.reduce_mean(tf.square(inputs @ weights - targets))
    optimizer.apply(tape.gradient(loss, [weights]), [weights])
    return bps.push_pull(loss)


graph = tf.function(step)
for number in range(10):
    mean_loss = graph()
    if bps.rank() == 0:
        print(f"step {number}: loss {mean_loss:.4f}")
