"""Fits a linear model, with the gradients averaged inside jax.jit.

bpsr-run -n 4 python examples/jax_pytrees.py
"""

import bpsr.jax
import jax

Params = dict[str, jax.Array]

bpsr.init()

# A made-up rule that all ranks share, and each rank's own samples of it.
rule = jax.random.normal(jax.random.key(0), (20, 4))
data_key, weights_key = jax.random.split(jax.random.key(1 + bpsr.rank()))
inputs = jax.random.normal(data_key, (256, 20))
targets = inputs @ rule + 1


def loss_of(params: Params) -> jax.Array:
    return ((inputs @ params["w"] + params["b"] - targets) ** 2).mean()


def step(params: Params) -> tuple[Params, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(params)
    gradients = bpsr.jax.push_pull_gradients(gradients)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, gradients), bpsr.jax.push_pull(loss)


params = {"w": jax.random.normal(weights_key, (20, 4)), "b": jax.numpy.zeros(4)}
params = bpsr.jax.broadcast(params, root=0)
compiled = jax.jit(step)
for number in range(10):
    params, mean_loss = compiled(params)
    if bpsr.rank() == 0:
        print(f"step {number}: loss {mean_loss:.4f}")
