"""bpsr.jax."""

import concurrent.futures
import contextlib
import itertools
import pathlib
import time
from unittest import mock

import bpsr
import bpsr.jax as bj
import compressed_runs as runs
import jax
import jax.numpy as jnp
import numpy as np
import support
from bpsr._frameworks import basics
from support import RANK, RANKS, agree, batch, close, everyones, raises, same

NUMBERS = itertools.count()
MODES = (lambda function: function, jax.jit)


def loss_of(weights, inputs, targets):
    hidden = jnp.tanh(inputs @ weights[0] + weights[1])
    return jnp.mean(jnp.square(hidden @ weights[2] + weights[3] - targets))


def check_pytrees_of_every_type():
    types = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.int8, jnp.int32)
    data = {np.dtype(each).name: everyones(each, 2, 3, dtype=each) for each in types}
    data |= {"scalar": everyones("scalar"), "empty": everyones("empty", 0, 2)}
    data["large"] = everyones("large", 1500, 2000)
    tree = ({name: each[RANK] for name, each in data.items()}, None, [])
    for mode in MODES:
        totals, *rest = mode(lambda tree: bj.push_pull(tree, average=False))(tree)
        assert rest == [None, []] and all(isinstance(each, jax.Array) for each in totals.values())
        for name, each in data.items():
            same(totals[name], each.astype(np.float64).sum(0).astype(each.dtype))
    same(bj.push_pull(tree[0]["float32"], rule=bpsr.Rule.MIN), data["float32"].min(0))
    assert bj.push_pull(float(RANK)) == 0.5 and bj.push_pull({}) == {}


def check_copies_serve_where_xla_lends_no_buffers():
    data = everyones("copied", 7, 2)
    with mock.patch.object(bj, "_lends_buffers", return_value=False) as asked:
        close(bj.push_pull([data[RANK]], name="copied")[0], data.mean(0))
        same(bj.broadcast(data[RANK], 1, name="copied"), data[1])
    assert asked.call_count == 2


def check_broadcast_takes_keys_and_ignores_the_others_values():
    data = everyones("broadcast", 4)
    tree = {
        "key": jax.random.key(RANK),
        "w": data[1] if RANK else jnp.full(4, jnp.nan),
        "on": RANK > 0,
    }
    for mode in MODES:
        found = mode(lambda tree: bj.broadcast(tree, 1))(tree)
        same(found["w"], data[1])
        assert found["key"] == jax.random.key(1) and found["on"]
    with raises(TypeError, "keys"):
        bj.push_pull(tree)
    with raises(bpsr.Error, "root is 2"):
        bj.broadcast(tree, 2)


def check_transformations_are_refused():
    with raises(ValueError, "JVP"):
        jax.grad(bj.push_pull)(1.0)
    with raises(Exception, "vmap"):
        jax.vmap(bj.push_pull)(jnp.ones(3))


def check_calls_keep_their_order():
    data = everyones("order", 12, 3)

    @jax.jit
    def means(x):
        heavy = jnp.ones((200, 200)) * x[0, 0]
        delay = 1e-30 * (heavy @ heavy).sum()
        bj.push_pull(x[0] * 5)  # Unused, but the peers count on it.
        rows = [bj.push_pull(row + delay * ((n + RANK) % 2)) for n, row in enumerate(x)]
        return jnp.stack(rows), jax.lax.map(bj.push_pull, x)

    pending = [(means(data[RANK] * n), bj.push_pull(data[RANK] + n)) for n in range(4)]
    close(bpsr.push_pull(data[RANK]), data.mean(0))
    for n, ((rows, scanned), outside) in enumerate(pending):
        close(rows, data.mean(0) * n)
        close(scanned, data.mean(0) * n)
        close(outside, data.mean(0) + n)


def train(weights, ranks, combine, momentum):
    @jax.jit
    def step(weights, velocities, inputs, targets):
        gradients = combine(jax.grad(loss_of)(weights, inputs, targets))
        velocities = jax.tree.map(lambda v, g: momentum * v + g, velocities, gradients)
        steps = jax.tree.map(lambda v, g: g + momentum * v, velocities, gradients)
        return jax.tree.map(lambda w, s: w - 0.1 * s, weights, steps), velocities

    state = weights, jax.tree.map(jnp.zeros_like, weights)
    for number in range(4):
        state = step(*state, *batch(number, ranks))
    return jax.block_until_ready(state[0])


def check_training_matches_one_process():
    weights = bj.broadcast(support.first_weights(RANK))
    reference = train(support.first_weights(), RANKS, lambda gradients: gradients, 0.9)
    agree(train(weights, [RANK], bj.push_pull_gradients, 0.9), reference)


def check_compression_and_momentum():
    def with_momentum(gradients):
        return bj.push_pull_gradients(gradients, name="with momentum", momentum=0.9)

    reference = train(support.first_weights(), RANKS, lambda gradients: gradients, 0.9)
    agree(train(support.first_weights(), [RANK], with_momentum, 0), reference)
    data = everyones("compressed", support.LARGE)

    @jax.jit
    def step(gradient, rate):
        return bj.push_pull_gradients(gradient, compression="topk:0.01", learning_rate=rate)

    with support.gradient_calls() as calls:
        close(bj.push_pull(data[RANK]), data.mean(0))
        for rate in (0.5, 0.25):
            assert support.is_top_hundredth(np.asarray(step(data[RANK], rate)))
    assert [call["learning_rate"] for call in calls] == [0.5, 0.25]


def check_trees_of_different_forms_share_no_state():
    data = everyones("forms", 3)
    trees = [data[RANK]], [data[RANK], data[RANK]]
    for factor in (1.5, 1.75):
        for tree in trees:
            close(bj.push_pull_gradients(tree, momentum=0.5)[0], factor * data.mean(0))


class Run:
    def __init__(self, params, is_scaled=False):
        self.name, self.scale = f"run {next(NUMBERS)}", 8.0 if is_scaled else None
        self.own = np.zeros(support.LARGE, np.float32)
        self.options = {"compression": params, "momentum": 0.5 * (params is runs.NESTEROV)}

    def step(self, gradient):
        scale = self.scale or 1.0
        mean = gradient * scale
        if self.options["compression"] is not None:
            options = self.options | {"name": self.name, "loss_scale": self.scale or 0.0}
            mean = np.asarray(bj.push_pull_gradients({"w": mean}, **options)["w"])
        if is_finite := np.isfinite(mean).all():
            self.own = self.own - mean / scale
        self.scale = self.scale and scale * (2 if is_finite else 0.25)

    def weights(self):
        return self.own

    def save(self, path):
        np.savez(path, weights=self.own, **bj.get_compression_state(self.name))

    def load(self, path):
        saved = dict(np.load(f"{path}.npz"))
        self.own = saved.pop("weights")
        bj.set_compression_state(jax.tree.map(jnp.asarray, saved), self.name)


def check_compressions_state_is_saved_and_restored():
    def broadcast(run):
        run.own = np.asarray(bj.broadcast(run.own))

    runs.resumes_bit_for_bit(Run)
    runs.rank_0_alone_saves_and_loads(Run, broadcast)
    runs.follows_the_loss_scale(Run, is_scaled=True)
    runs.trained(run := Run("onebit"), range(1))
    assert bj.get_compression_state(run.name)
    bj.free_compression_state(run.name)
    assert not bj.get_compression_state(run.name)


def check_the_example():
    support.example_learns("jax_pytrees.py")
    bpsr.shutdown()


def check_leaving_waits_for_calls_that_jax_has_yet_to_make():
    data = everyones("leaving", 600, 600)
    square, mean = jax.jit(lambda x: x @ x), jax.jit(lambda x: bj.push_pull((x @ x)[0]))
    # Once both are compiled, the first is still running when the second is asked for.
    mean(square(data[RANK])).block_until_ready()
    bj.init()
    basics.shutdown()
    pending = mean(square(data[RANK] / 25))
    try:
        bj.shutdown()
        with raises(bpsr.Error, r"has not joined a job; call init"):
            bj.push_pull(1.0)
        close(pending, np.linalg.matrix_power(data / 25, 4)[:, 0].mean(0), 1e-3)
    finally:
        basics.init()


def check_an_interrupted_call_lets_go_of_its_buffers():
    ended = pathlib.Path("the interrupted job has ended")
    with support.another_job():
        if RANK == 0:
            interrupt = mock.patch.object(concurrent.futures, "wait", side_effect=KeyboardInterrupt)
            with interrupt, raises(RuntimeError, "KeyboardInterrupt"):
                jax.block_until_ready(bj.push_pull(jnp.ones(5)))
            ended.touch()
            assert not bpsr.is_initialized()
            with raises(bpsr.Error, "KeyboardInterrupt interrupted"):
                basics.shutdown()
        else:
            with contextlib.suppress(RuntimeError):
                jax.block_until_ready(bj.push_pull(jnp.ones(5)))
            with raises(bpsr.Error, "KeyboardInterrupt interrupted"):
                bpsr.barrier()
            # The failed job's scheduler would refuse this rank's next join.
            with raises(bpsr.Error, "KeyboardInterrupt interrupted"):
                basics.shutdown()
            while not ended.exists():
                time.sleep(0.01)
    assert bj.push_pull(float(RANK)) == 0.5


def check_a_mismatch_reaches_every_rank_and_the_next_call_works():
    with raises(RuntimeError, r"\['a'\].* on rank 0, but .*\['b'\]"):
        jax.block_until_ready(jax.jit(bj.push_pull)({"ab"[RANK]: jnp.ones(2)}))
    assert bj.push_pull(float(RANK)) == 0.5
