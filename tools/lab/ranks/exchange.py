"""A rank of the frameworks' scenarios: times the call that averages a step's gradients.

No environment has every framework, so each is imported where it is used.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bpsr
import numpy as np
from numpy.typing import NDArray

Arrays = Sequence[NDArray[np.float32]]


@dataclass(frozen=True)
class Exchange:
    """Only run is timed. It returns once the means can be read."""

    version: str
    run: Callable[[], Sequence[Any]]
    prepare: Callable[[], None] = lambda: None
    read: Callable[[Any], Any] = np.asarray


def in_tensorflow(gradients: Arrays) -> Exchange:
    import byteps.tensorflow as bps
    import tensorflow as tf

    variables = [tf.Variable(tf.zeros_like(each)) for each in gradients]
    own = [tf.constant(each) for each in gradients]

    def means(upstream: Any) -> Any:
        with bps.DistributedGradientTape(tf.GradientTape()) as tape:
            outputs = [tf.identity(each) for each in variables]
        return tape.gradient(outputs, variables, upstream)

    graph = tf.function(means)
    return Exchange(f"TensorFlow {tf.__version__}", lambda: graph(own))


def in_keras(gradients: Arrays) -> Exchange:
    import byteps.keras as bps
    import keras
    import tensorflow as tf

    # Its step is to keep the gradient, which takes no arithmetic.
    step = {"update_step": lambda self, gradient, variable, rate: variable.assign(gradient)}
    optimizer = bps.DistributedOptimizer(type("Keeper", (keras.optimizers.SGD,), step)())
    variables = [keras.Variable(np.zeros_like(each)) for each in gradients]
    own = [tf.constant(each) for each in gradients]
    optimizer.build(variables)
    graph = tf.function(lambda local: optimizer.apply(local, variables))

    def forget() -> None:
        for each in variables:
            each.assign(tf.zeros_like(each))

    def run() -> Sequence[Any]:
        graph(own)
        return variables

    return Exchange(f"Keras {keras.__version__}", run, forget)


def in_mxnet(gradients: Arrays) -> Exchange:
    import byteps.mxnet as bps
    import mxnet as mx

    params = [mx.gluon.Parameter(f"p{n}", shape=each.shape) for n, each in enumerate(gradients)]
    for param in params:
        param.initialize(mx.init.Zero())
    own = [mx.nd.array(each) for each in gradients]
    trainer = bps.DistributedTrainer(params, "sgd")

    def backward() -> None:
        with mx.autograd.record():
            outputs = [param.data() * 1 for param in params]
        mx.autograd.backward(outputs, own)
        mx.nd.waitall()

    def run() -> Sequence[Any]:
        trainer.allreduce_grads()
        mx.nd.waitall()
        return [param.grad() for param in params]

    return Exchange(f"MXNet {mx.__version__}", run, backward, lambda mean: mean.asnumpy())


def in_jax(gradients: Arrays) -> Exchange:
    import bpsr.jax
    import jax

    own = [jax.numpy.asarray(each) for each in gradients]
    compiled = jax.jit(bpsr.jax.push_pull_gradients)

    def run() -> Sequence[Any]:
        return [each.block_until_ready() for each in compiled(own)]

    return Exchange(f"JAX {jax.__version__}", run)


FRAMEWORKS = {"tensorflow": in_tensorflow, "keras": in_keras, "mxnet": in_mxnet, "jax": in_jax}


def time_once(exchange: Exchange, expected: Arrays) -> float:
    """The slowest rank's time. Nothing else runs while any rank is timed."""
    exchange.prepare()
    bpsr.barrier()
    start = time.perf_counter()
    means = exchange.run()
    slowest = float(bpsr.push_pull(time.perf_counter() - start, rule=bpsr.Rule.MAX))
    for place, (mean, wanted) in enumerate(zip(means, expected, strict=True)):
        if not np.array_equal(exchange.read(mean), wanted):
            raise SystemExit(f"the mean of tensor {place} is wrong")
    return slowest


def main() -> None:
    parser = argparse.ArgumentParser(description="A rank of tools/benchmark.")
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("counts", type=Path)
    parser.add_argument("--iterations", type=int, required=True)
    parser.add_argument("--warm-up", type=int, required=True)
    arguments = parser.parse_args()
    bpsr.init()
    # Each rank's own multiple of small integers, so that the mean is exact.
    generator, counts = np.random.default_rng(0), map(int, arguments.counts.read_text().split())
    shared = [generator.integers(-999, 999, n, np.int16).astype(np.float32) for n in counts]
    exchange = FRAMEWORKS[arguments.framework]([each * (1 + bpsr.rank()) for each in shared])
    for each in shared:
        each *= (1 + bpsr.size()) / 2
    rounds = range(arguments.warm_up + arguments.iterations)
    seconds = [time_once(exchange, shared) for _ in rounds][arguments.warm_up :]
    print(json.dumps({"version": exchange.version, "seconds": seconds}))
    bpsr.shutdown()


if __name__ == "__main__":
    main()
