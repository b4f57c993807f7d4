"""Compression's state in the checkpoints of Keras and TensorFlow."""

import functools
import pickle
import warnings
from unittest import mock

import byteps.tensorflow as bps
import compressed_runs as runs
import keras
import numpy as np
import support
import tensorflow as tf
from bpsr._keras import optimizer as patches
from byteps.keras import callbacks
from support import LARGE, RANK, raises, same

v1 = tf.compat.v1


def scaled(optimizer):
    return keras.optimizers.LossScaleOptimizer(optimizer, 8.0, dynamic_growth_steps=2)


class Fitted:
    """scaler says whether a LossScaleOptimizer is "inside" the distributed one, or "outside"."""

    def __init__(self, params, suffix=".keras", scaler=None, is_traced=False, **options):
        optimizer = keras.optimizers.SGD(0.125, momentum=0.5, **options)
        optimizer = scaled(optimizer) if scaler == "inside" else optimizer
        if params is not None:
            bps.DistributedOptimizer(optimizer, compression_params=params)
        optimizer = scaled(optimizer) if scaler == "outside" else optimizer
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        self.model, self.suffix = keras.Sequential([keras.Input([LARGE]), layer]), suffix
        self.model.compile(optimizer, weighted_by_targets, run_eagerly=not is_traced)
        optimizer.build(self.model.weights)

    def step(self, gradient):
        self.model.train_on_batch(gradient[None], np.ones((1, 1)))

    def weights(self):
        return self.model.get_weights()[0]

    def save(self, path):
        if self.suffix == ".keras":
            self.model.save(path + self.suffix)
        else:
            shards = {"max_shard_size": 3e-4} if self.suffix.endswith("json") else {}
            self.model.save_weights(path + self.suffix, **shards)

    def load(self, path):
        self.model.load_weights(path + self.suffix)


@keras.saving.register_keras_serializable()
def weighted_by_targets(targets, outputs):
    return targets * outputs


class Reloaded(Fitted):
    def load(self, path):
        self.model = keras.saving.load_model(path + self.suffix)


class Looped:
    """A loop of the program's own, with a tf.train.Checkpoint. kind says what averages."""

    def __init__(self, params, kind="keras", is_scaled=False, is_traced=False):
        self.variable, self.wrap = tf.Variable(tf.zeros(LARGE)), lambda tape: tape
        optimizer, more = keras.optimizers.SGD(0.125, momentum=0.5), {}
        optimizer = scaled(optimizer) if is_scaled else optimizer
        if kind == "v1":
            optimizer = v1.train.AdamOptimizer(0.125)
        if kind == "tape" and params is not None:
            momentum = 0.5 if params is runs.NESTEROV else None
            options = {"compression_params": params, "momentum": momentum}
            self.wrap = functools.partial(bps.DistributedGradientTape, **options)
            more["compression"] = bps.CompressionState([self.variable])
        elif params is not None:
            optimizer = bps.DistributedOptimizer(optimizer, compression_params=params)
        self.optimizer, self.scale = optimizer, optimizer.scale_loss if is_scaled else tf.identity
        self.checkpoint = tf.train.Checkpoint(variable=self.variable, optimizer=optimizer, **more)
        if is_traced:
            self.step = tf.function(self.step)

    def step(self, gradient):
        with self.wrap(tf.GradientTape()) as tape:
            loss = self.scale(tf.reduce_sum(self.variable * gradient))
        self.optimizer.apply_gradients([(tape.gradient(loss, self.variable), self.variable)])

    def weights(self):
        return self.variable.numpy()

    def save(self, path):
        if isinstance(self.optimizer, v1.train.Optimizer):
            self.optimizer._optimizer._create_slots([self.variable])
        elif not self.optimizer.built:
            self.optimizer.build([self.variable])
        self.checkpoint.write(path)

    def load(self, path):
        self.checkpoint.read(path).assert_existing_objects_matched()


def check_keras_files_resume_bit_for_bit():
    runs.resumes_bit_for_bit(Fitted)
    runs.resumes_bit_for_bit(functools.partial(Reloaded, scaler="outside"), [runs.NESTEROV])
    runs.resumes_bit_for_bit(lambda params: Fitted(params, ".weights.json"), ["topk:0.01"])
    traced = functools.partial(Fitted, suffix=".weights.h5", scaler="inside", is_traced=True)
    runs.resumes_bit_for_bit(traced, ["topk:0.01"])


def check_a_pickle_and_an_optimizer_that_is_wrapped_later_keep_the_state():
    run, late, copied = Fitted("topk:0.01"), Fitted(None), Fitted(None)
    runs.trained(run, range(2))
    run.save(f"late-{RANK}")
    late.load(f"late-{RANK}")
    bps.DistributedOptimizer(late.model.optimizer, compression_params="topk:0.01")
    copied.model = pickle.loads(pickle.dumps(run.model))
    uninterrupted = runs.trained(run, range(2, 4))
    for each in (late, copied):
        same(runs.trained(each, range(2, 4)), uninterrupted)


def check_a_file_with_state_opens_in_plain_keras():
    run = Fitted("topk:0.01")
    runs.trained(run, range(2))
    run.save(f"plain-{RANK}")
    unpatched = {"load_assets": lambda *_: None, "load_own_variables": patches._load_own_variables}
    with (
        mock.patch.multiple(keras.optimizers.Optimizer, **unpatched),
        mock.patch.object(keras.Model, "compile_from_config", patches._compile_from_config),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", UserWarning)
        optimizer = keras.saving.load_model(f"plain-{RANK}.keras").optimizer
    assert type(optimizer) is keras.optimizers.SGD
    same(optimizer.momentums[0].numpy(), run.model.optimizer.momentums[0].numpy())


def check_checkpoints_of_tensorflow_resume_bit_for_bit():
    runs.resumes_bit_for_bit(Looped, [runs.NESTEROV])
    runs.resumes_bit_for_bit(functools.partial(Looped, kind="tape"))
    runs.resumes_bit_for_bit(functools.partial(Looped, is_traced=True), ["topk:0.01"])
    runs.resumes_bit_for_bit(functools.partial(Looped, kind="v1"), ["randomk:0.1"])
    with raises(ValueError, "'1/0', but this one is for 1 variables"):
        bps.CompressionState([tf.Variable(1.0)]).load({"1/0": np.zeros(80, np.uint8)})
    with raises(ValueError, "float32 of shape .*bytes that were saved"):
        bps.CompressionState([tf.Variable(1.0)]).load({"0/0": np.zeros(80, np.float32)})


def check_a_graph_may_write_the_checkpoint():
    run, resumed, path = Looped("topk:0.01"), Looped("topk:0.01"), f"traced-{RANK}"
    run.optimizer.build([run.variable])
    write = tf.function(lambda: run.checkpoint.write(path), autograph=False)
    write()
    runs.trained(run, range(2))
    write()
    resumed.load(path)
    same(runs.trained(resumed, range(2, 4)), runs.trained(run, range(2, 4)))


def check_a_checkpoint_may_be_written_in_the_background():
    run, path = Looped("topk:0.01", "tape"), f"background-{RANK}"
    state = bps.CompressionState([run.variable])
    checkpoint = tf.train.Checkpoint(state=state)
    for step in range(3):
        runs.trained(run, [step])
        checkpoint.write(path, tf.train.CheckpointOptions(enable_async=True))
    saved = state.save()
    runs.trained(run, [3])
    checkpoint.read(path)
    same(state.save()["0/0"], saved["0/0"])


def check_a_session_resumes_bit_for_bit():
    def trained(steps, saved=None):
        with tf.Graph().as_default(), v1.Session() as session:
            variable, fed = tf.Variable(tf.zeros(LARGE)), v1.placeholder(tf.float32)
            plain = v1.train.GradientDescentOptimizer(0.125)
            optimizer = bps.DistributedOptimizer(plain, compression_params="topk:0.01")
            step = optimizer.minimize(tf.reduce_sum(variable * fed))
            session.run(variable.initializer)
            if saved:
                session.run(variable.assign(saved[0]))
                optimizer.compression_state.load(saved[1])
            for number in steps:
                session.run(step, {fed: runs.random(number)[RANK]})
            return session.run(variable), optimizer.compression_state.save()

    same(trained(range(2, 4), trained(range(2)))[0], trained(range(4))[0])


def check_rank_0_alone_saves_and_loads():
    def by_callback(run):
        callback = callbacks.BroadcastGlobalVariablesCallback(0)
        callback.set_model(run.model)
        callback.on_train_begin()

    def by_hand(run):
        if not run.optimizer.built:
            run.optimizer.build([run.variable])
        bps.broadcast_variables([run.variable, *run.optimizer.variables], 0)

    runs.rank_0_alone_saves_and_loads(Fitted, by_callback)
    runs.rank_0_alone_saves_and_loads(Looped, by_hand)


def check_the_state_follows_the_loss_scale():
    runs.follows_the_loss_scale(Fitted, scaler="inside")
    runs.follows_the_loss_scale(Fitted, scaler="outside", is_traced=True)
    runs.follows_the_loss_scale(functools.partial(Looped, kind="tape"), is_scaled=True)


def check_clipping_and_loss_scaling_match_one_process():
    runs.matches_one_process(Fitted, scaler="inside", global_clipnorm=0.5)
    runs.matches_one_process(Fitted, scaler="outside", clipvalue=0.5, gradient_accumulation_steps=2)


def check_the_state_dies_with_its_owner():
    runs.dies_with_its_owner(functools.partial(Fitted, is_traced=True))
    runs.dies_with_its_owner(functools.partial(Looped, kind="tape"))


def check_the_state_outlives_a_job():
    run, suspended = Fitted("topk:0.01"), Fitted("topk:0.01")
    uninterrupted = runs.trained(run, range(4))
    runs.trained(suspended, range(2))
    with support.another_job():
        same(runs.trained(suspended, range(2, 4)), uninterrupted)
