"""Trains a small classifier with Gluon.

bpsr-run -n 4 python examples/mxnet_byteps.py
"""

import byteps.mxnet as bps
import mxnet as mx
import numpy as np

bps.init()

# A made-up rule that all ranks share, and each rank's own samples of it.
rule = np.random.default_rng(0).normal(size=(20, 4))
inputs = np.random.default_rng(1 + bps.rank()).normal(size=(16, 64, 20))
labels = (inputs @ rule).argmax(axis=2)

net = mx.gluon.nn.Sequential()
net.add(mx.gluon.nn.Dense(64, "relu"), mx.gluon.nn.Dense(4))
net.initialize()
loss_of = mx.gluon.loss.SoftmaxCrossEntropyLoss()
options = {"learning_rate": 0.05, "momentum": 0.9}
trainer = bps.DistributedTrainer(net.collect_params(), "sgd", options)

for epoch in range(5):
    mean_loss = mx.nd.zeros(1)
    for batch, answers in zip(mx.nd.array(inputs), mx.nd.array(labels), strict=True):
        with mx.autograd.record():
            loss = loss_of(net(batch), answers)
        loss.backward()
        trainer.step(len(batch))
        mean_loss += loss.mean() / len(inputs)
    bps.byteps_push_pull(mean_loss, name="loss")
    if bps.rank() == 0:
        print(f"epoch {epoch}: loss {mean_loss.asscalar():.4f}")
