"""byteps.keras, under Model.fit."""

import copy
import json
import pickle
import shutil
import zipfile
from unittest import mock

import bpsr
import byteps.keras as bps
import byteps.tensorflow.keras
import byteps.tensorflow.keras.callbacks
import keras
import numpy as np
import support
import tensorflow as tf
from bpsr._frameworks import basics
from support import RANK, RANKS, SIZE, agree, batch, close, everyones, raises, same

STEPS = 3
callbacks = bps.callbacks


class Halved(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient / 2, variable, learning_rate)


def sgd(**options):
    return keras.optimizers.SGD(0.1, momentum=0.9, **options)


def model_with(optimizer, owner=0, **options):
    layers = [keras.Input([6]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(3)]
    model = keras.Sequential(layers)
    model.set_weights(support.first_weights(owner))
    model.compile(optimizer, "mse", **options)
    return model


def data_of(ranks):
    return [
        np.concatenate(each) for each in zip(*(batch(n, ranks) for n in range(STEPS)), strict=True)
    ]


def fit(model, ranks, *callbacks, data=None, **options):
    options.update(batch_size=5 * len(ranks), shuffle=False, verbose=0, callbacks=list(callbacks))
    model.fit(*(data or data_of(ranks)), **options)
    return model


def check_both_names_have_the_same_calls():
    other = byteps.tensorflow.keras
    assert all(hasattr(other, name) for name in bps.__all__)
    support.classes_have_public_names(byteps.tensorflow, byteps.tensorflow.distribute, callbacks)
    assert other.DistributedOptimizer is bps.DistributedOptimizer
    assert other.callbacks.MetricAverageCallback is callbacks.MetricAverageCallback
    assert float(bps.push_pull(float(RANK), name="loss")) == 0.5
    same(bps.push_pull([RANK, 5], average=False), np.array([1, 10], np.int32))
    assert int(bps.broadcast(10 + RANK, 1, name="epoch")) == 11
    with raises(ValueError, "gradient_accumulation_steps"):
        bps.DistributedOptimizer(sgd(), backward_passes_per_step=2)
    with raises(ValueError, "compression_params"):
        bps.DistributedOptimizer(sgd(), compression="onebit")
    with raises(ValueError, "name is .* by keyword"):
        bps.push_pull(1.0, byteps.tensorflow.Sum)


def check_fit_matches_one_process():
    def adam():
        return keras.optimizers.Adam(0.01, global_clipnorm=0.3)

    def accumulating():
        return sgd(gradient_accumulation_steps=2)

    for make, options in [
        (adam, {"steps_per_execution": 1}),
        (accumulating, {"run_eagerly": True}),
    ]:
        optimizer = bps.DistributedOptimizer(make())
        assert type(optimizer).__name__ == type(make()).__name__
        both = callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()
        model = model_with(optimizer, RANK, metrics=["mae"], **options)
        fit(model, [RANK], *both, epochs=2, validation_data=batch("test", [RANK]))
        reference = model_with(make(), metrics=["mae"], run_eagerly=True)
        fit(reference, RANKS, epochs=2, validation_data=batch("test", RANKS))
        agree(model.get_weights(), reference.get_weights())
        for name in ("loss", "mae", "val_loss"):
            agree(model.history.history[name], reference.history.history[name])


def check_sparse_and_absent_gradients():
    def trained(optimizer, ranks):
        table = keras.layers.Embedding(50, 3)
        table.add_weight(shape=[2], initializer="ones", name="unused")
        model = keras.Sequential([keras.Input([], dtype="int32"), table])
        table.embeddings.assign(support.values("table", 50, 3))
        model.compile(optimizer, "mse")
        inputs, targets = data_of(ranks)
        rows = np.abs(inputs[:, 0] * 4).astype(np.int32)
        return fit(model, ranks, data=(rows, targets)).get_weights()

    reference = trained(sgd(), RANKS)
    agree(trained(bps.DistributedOptimizer(sgd()), [RANK]), reference)
    narrow = bps.DistributedOptimizer(sgd(), compression=bps.Compression.fp16)
    agree(trained(narrow, [RANK]), reference, 1e-3)


def check_a_model_that_fit_builds_is_broadcast_after_a_batch():
    keras.utils.set_random_seed(RANK)
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(3)]
    model = keras.Sequential(layers)
    model.compile(bps.DistributedOptimizer(sgd()), "mse", steps_per_execution=2)
    fit(model, [RANK], callbacks.BroadcastGlobalVariablesCallback(1))
    state = [*model.get_weights(), *model.optimizer.variables]
    agree(state, state)
    byteps.tensorflow.broadcast_variables(model.variables, 0)
    first, second = bpsr.allgather_object(layers[1].seed_generator.state.numpy())
    assert (first != second).any()


def check_load_model_goes_on_where_it_was():
    model = model_with(bps.DistributedOptimizer(Halved(0.1, 0.9)), run_eagerly=True)
    fit(model, [RANK]).save(f"{RANK}.keras")
    loaded = bps.load_model(f"{RANK}.keras", custom_optimizers=[Halved])
    assert isinstance(loaded.optimizer, Halved)
    reference = fit(model_with(Halved(0.1, 0.9), run_eagerly=True), RANKS, epochs=2)
    agree(fit(loaded, [RANK]).get_weights(), reference.get_weights())


def takes_a_mean_step(model):
    """Of SGD(1.0), where the ranks' gradients are 0 and 1."""
    before = model.get_weights()
    model.optimizer.apply([RANK * tf.ones_like(each) for each in model.weights], model.weights)
    step = support.flat(before) - support.flat(model.get_weights())
    assert np.allclose(step, 0.5) or np.allclose(step, RANK)
    return np.allclose(step, 0.5)


def as_saved_by_release_0_1(path, choice=None):
    with zipfile.ZipFile(path) as new, zipfile.ZipFile(f"old-{path}", "w") as old:
        for name in new.namelist():
            if not name.startswith("assets"):
                old.writestr(name, new.read(name))
        if choice:
            old.writestr("assets/optimizer/bpsr-compression.json", json.dumps(choice))
    return old.filename


def check_a_model_that_keras_loads_goes_on_averaging():
    path, plain = f"plainly-{RANK}.keras", keras.optimizers.SGD
    model = model_with(bps.DistributedOptimizer(plain(1.0)))
    model.save(path)
    assert takes_a_mean_step(keras.models.load_model(path))
    assert takes_a_mean_step(keras.models.load_model(as_saved_by_release_0_1(path)))
    assert takes_a_mean_step(pickle.loads(pickle.dumps(model)))
    assert takes_a_mean_step(copy.deepcopy(model))
    shutil.unpack_archive(path, f"folder-{RANK}", "zip")
    assert takes_a_mean_step(keras.models.load_model(f"folder-{RANK}"))
    basics.shutdown()
    try:
        early = keras.models.load_model(path)
        assert not takes_a_mean_step(early)
        with raises(ValueError, "call init"):
            takes_a_mean_step(bps.load_model(path))
    finally:
        basics.init()
    assert takes_a_mean_step(early)
    halves = byteps.tensorflow.DistributedOptimizer(plain(0.5), op=byteps.tensorflow.Sum)
    model_with(halves).save(path)
    assert takes_a_mean_step(keras.models.load_model(path))
    assert takes_a_mean_step(bps.load_model(path))
    model_with(plain(1.0)).save(path)
    assert not takes_a_mean_step(keras.models.load_model(path))
    assert takes_a_mean_step(bps.load_model(path))


def check_a_saved_model_keeps_its_compression():
    def momentum_sent(model):
        with support.gradient_calls() as calls:
            model.optimizer.apply([tf.ones_like(each) for each in model.weights], model.weights)
        return calls[0].get("compression"), calls[0].get("momentum")

    path, optimizer = f"compressed-{RANK}.keras", sgd()
    params = {"compressor": "onebit", "scaling": True, "momentum": "nesterov"}
    model = model_with(bps.DistributedOptimizer(optimizer, compression_params=params))
    assert momentum_sent(model) == ("onebit", 0.9)
    model.save(path)
    assert momentum_sent(bps.load_model(path)) == ("onebit", 0.9)
    assert momentum_sent(bps.load_model(path, compression_params="none")) == ("none", None)
    assert momentum_sent(keras.saving.load_model(path)) == ("onebit", 0.9)
    for asked, momentum in [(None, None), (True, 0.9)]:
        old = as_saved_by_release_0_1(path, {"text": "topk:0.5", "move_momentum": asked})
        assert momentum_sent(bps.load_model(old)) == ("topk:0.5", momentum)


def check_a_step_that_was_traced_without_averaging_is_traced_again():
    reference = fit(model_with(sgd(), run_eagerly=True), RANKS, epochs=3)
    wrapped, broadcast = (fit(model_with(sgd()), RANKS, epochs=2) for _ in range(2))
    bps.DistributedOptimizer(wrapped.optimizer)
    fit(wrapped, [RANK])
    fit(broadcast, [RANK], callbacks.BroadcastGlobalVariablesCallback(0))
    for model in (wrapped, broadcast):
        agree(model.get_weights(), reference.get_weights())


def check_keras_2_is_refused_with_what_to_do():
    theirs = type("Own", (type("Theirs", (), {"__module__": "tf_keras.src.engine"}),), {})()
    for call in (
        bps.DistributedOptimizer,
        byteps.tensorflow.DistributedOptimizer,
        callbacks.BroadcastGlobalVariablesCallback(0).set_model,
    ):
        with raises(ValueError, "tf_keras.*unset TF_USE_LEGACY_KERAS.*DistributedGradientTape"):
            call(theirs)


def check_an_optimizer_from_the_config_of_a_distributed_one_is_distributed():
    data, plain = everyones("from config", 3), keras.optimizers.SGD
    summing = byteps.tensorflow.DistributedOptimizer(plain(1.0), op=byteps.tensorflow.Sum)
    scaled = bps.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(plain(1.0), 4.0))
    for original, step in [(summing, data.sum(0)), (scaled, data.mean(0) / 4)]:
        weights = keras.Variable(np.zeros(3, np.float32))
        original.from_config(original.get_config()).apply([tf.constant(data[RANK])], [weights])
        agree([weights], [-step])


def check_the_root_alone_may_have_loaded_a_checkpoint():
    def model(has_trained):
        optimizer = keras.optimizers.LossScaleOptimizer(sgd(), 4.0 if has_trained else 64.0)
        result = model_with(optimizer, run_eagerly=True)
        if has_trained:
            fit(result, RANKS).optimizer.learning_rate = 0.02
        return result

    def halving():
        return callbacks.LearningRateScheduleCallback(lambda epoch: 0.5**epoch)

    resumed = model(RANK == 0)
    bps.DistributedOptimizer(resumed.optimizer)
    fit(resumed, [RANK], callbacks.BroadcastGlobalVariablesCallback(0), halving(), epochs=2)
    agree(resumed.get_weights(), fit(model(True), RANKS, halving(), epochs=2).get_weights())


def check_optimizers_inside_others_exchange_once_and_skip_together():
    data, scaled = everyones("nested", 3), keras.optimizers.LossScaleOptimizer

    def multi(*inner):
        by_name = keras.optimizers.OptimizerMap(inner[0], {"second": inner[1]})
        return keras.optimizers.MultiOptimizer(by_name)

    def plain():
        return keras.optimizers.SGD(1.0)

    late = scaled(plain(), 4.0)
    bps.DistributedOptimizer(late.inner_optimizer)
    for optimizer in (
        late,
        scaled(multi(bps.DistributedOptimizer(plain()), bps.DistributedOptimizer(plain())), 4.0),
        scaled(bps.DistributedOptimizer(multi(plain(), plain())), 4.0),
    ):
        weights = [keras.Variable(np.zeros(3, np.float32), name=n) for n in ("first", "second")]
        with support.gradient_calls() as calls:
            for gradient in (data[RANK] * (np.inf if RANK else 1), data[RANK]):
                optimizer.apply([tf.constant(gradient)] * 2, weights)
        agree(weights, [-data.mean(0) / 2] * 2)
        assert len(calls) == 4


def by_hand(rates, corrected):
    """SGD with momentum on the whole batch. Corrected, its velocity has no learning rate in it."""
    model = model_with(None)
    velocities = [0] * 4
    for number, rate in enumerate(rates):
        inputs, targets = batch(number % STEPS, RANKS)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs) - targets))
        for place, gradient in enumerate(tape.gradient(loss, model.weights)):
            velocities[place] = 0.9 * velocities[place] + gradient * (1 if corrected else rate)
            model.weights[place].assign_sub(velocities[place] * (rate if corrected else 1))
    return model.get_weights()


def check_warm_up_and_schedule():
    rates = [0.1 * (1 + (n + 1) / (2 * STEPS) * (SIZE - 1)) / SIZE for n in range(2 * STEPS)]
    rates += [0.1 * 0.3] * STEPS + [0.1 / 3] * STEPS + [0.1 / 4] * STEPS
    for corrected in (True, False):
        options = {"momentum_correction": corrected}
        model = fit(
            model_with(bps.DistributedOptimizer(sgd())),
            [RANK],
            callbacks.LearningRateWarmupCallback(2, **options),
            callbacks.LearningRateScheduleCallback(0.3, 2, 3, **options),
            callbacks.LearningRateScheduleCallback(lambda epoch: 1 / epoch, 3, **options),
            epochs=5,
        )
        close(model.history.history["lr"], rates[STEPS - 1 :: STEPS])
        agree(model.get_weights(), by_hand(rates, corrected))
    warm_up = callbacks.LearningRateWarmupCallback(1, steps_per_epoch=2 * STEPS)
    close(fit(model, [RANK], warm_up).history.history["lr"], rates[-1:])
    for stale in (
        callbacks.LearningRateScheduleCallback(0.3, 2, 3),
        callbacks.LearningRateWarmupCallback(6),
    ):
        with raises(ValueError, "resumes at epoch 5.* initial_lr"):
            fit(model, [RANK], stale, initial_epoch=5, epochs=6)
    ended = callbacks.LearningRateWarmupCallback(2)
    given = callbacks.LearningRateScheduleCallback(0.3, 2, initial_lr=0.1)
    close(fit(model, [RANK], ended, given, initial_epoch=5, epochs=6).history.history["lr"], [0.03])
    for kind, *horovods in [
        (callbacks.LearningRateWarmupCallback, 0.05),
        (callbacks.LearningRateWarmupCallback, 2.0, 5),
        (callbacks.LearningRateScheduleCallback, 0.1, 0.01, 30),
        (callbacks.LearningRateScheduleCallback, 0.1, lambda epoch: 1),
    ]:
        with raises(ValueError, "by keyword"):
            kind(*horovods)
    assert callbacks.LearningRateWarmupCallback(warmup_epochs=0.5).end_epoch == 0.5
    endless = tf.data.Dataset.from_tensors(batch(0, [RANK])).filter(lambda *_: True)
    with raises(ValueError, "steps_per_epoch"):
        model.fit(endless, callbacks=[callbacks.LearningRateWarmupCallback()], shuffle=False)


def check_an_overflow_on_one_rank_skips_the_step_on_all():
    inputs, targets = data_of([RANK])
    targets[5] = np.inf if RANK == 1 else targets[5]
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = model_with(bps.DistributedOptimizer(sgd()))
    finally:
        keras.config.set_dtype_policy("float32")
    with support.gradient_calls() as calls:
        fit(model, [RANK], data=(inputs, targets))
    assert [call["loss_scale"] for call in calls] == [2.0**15] * 8 + [2.0**14] * 4
    reference = model_with(sgd(), run_eagerly=True)
    for number in (0, 2):
        reference.train_on_batch(*batch(number, RANKS))
    agree(model.get_weights(), reference.get_weights(), 3e-3)


def check_a_broadcast_neither_repeats_nor_undoes_an_asynchronous_step():
    data = everyones("asynchronous", 3)
    with support.another_job(BYTEPS_ENABLE_ASYNC="1"):
        weights = keras.Variable(np.zeros(3, np.float32))
        optimizer = bps.DistributedOptimizer(keras.optimizers.SGD(1.0))
        optimizer.apply([tf.zeros(3)], [weights])
        for root in RANKS:
            for turn in RANKS:
                if turn == RANK:
                    optimizer.apply([tf.constant(data[RANK])], [weights])
                bpsr.barrier()
            byteps.tensorflow.broadcast_variables([weights], root)
            agree([weights], [weights])
        optimizer.pull_weights()
        bpsr.barrier()
        optimizer.pull_weights()
        agree([weights], [-SIZE * data.sum(0)])


def check_xla_is_off_unless_asked_for():
    gpu = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    with mock.patch.object(tf.config, "list_physical_devices", return_value=gpu):
        assert model_with(sgd()).jit_compile
        assert not model_with(bps.DistributedOptimizer(sgd())).jit_compile
    with raises(ValueError, "jit_compile=False"):
        fit(model_with(bps.DistributedOptimizer(sgd()), jit_compile=True), [RANK])


def check_compression_follows_the_optimizer():
    gradient = tf.constant(everyones("compressed", support.LARGE)[RANK])

    def step(optimizer, params):
        weights = keras.Variable(np.zeros(support.LARGE, np.float32))
        bps.DistributedOptimizer(optimizer, compression_params=params).apply([gradient], [weights])
        agree([weights], [weights])
        return weights.numpy()

    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.25, 9), 0.5)
    topk = {"compressor": "topk", "k": 0.01}
    with support.gradient_calls() as calls:
        assert support.is_top_hundredth(step(optimizer, topk | {"momentum": "nesterov"}))
        step(sgd(), topk)
        step(keras.optimizers.Adam(), topk | {"momentum": "nesterov"})
    sent = [(call.get("momentum"), call.get("learning_rate")) for call in calls]
    assert sent == [(0.5, 0.25), (None, None), (None, None)]
    assert optimizer.get_config()["momentum"] == 0.5
    scales = keras.Variable(np.zeros(support.LARGE, np.float32))
    scales.overwrite_with_gradient = True
    bps.DistributedOptimizer(sgd(), compression_params="onebit").apply([gradient], [scales])
    close(scales.numpy(), everyones("compressed", support.LARGE).mean(0))


def check_the_example():
    support.example_learns("keras_byteps.py")
