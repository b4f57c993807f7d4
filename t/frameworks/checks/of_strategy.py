"""byteps.tensorflow.distribute.MirroredStrategy."""

import bpsr
import byteps.tensorflow as bps
import keras
import numpy as np
import of_keras
import of_tensorflow
import tensorflow as tf
from of_keras import fit, model_with, sgd
from support import RANK, RANKS, SIZE, agree, batch, close, everyones, raises, same

STRATEGY = bps.distribute.MirroredStrategy()


def check_reductions_span_the_ranks():
    data = everyones("reduced", 3, 2)

    def in_replica():
        context = tf.distribute.get_replica_context()
        own = tf.constant(data[RANK])
        totals = context.all_reduce("SUM", [own, tf.constant(RANK + 1)])
        return context.replica_id_in_sync_group, totals, context.all_gather(own, 1)

    assert STRATEGY.num_replicas_in_sync == SIZE
    for mode in of_tensorflow.MODES:
        replica, (total, count), joined = mode(lambda: STRATEGY.run(in_replica))()
        assert (int(replica), int(count)) == (RANK, 3)
        close(total, data.sum(0))
        same(joined, np.concatenate(data, 1))
    own = STRATEGY.experimental_distribute_values_from_function(
        lambda context: tf.constant(data[context.replica_id_in_sync_group])
    )
    close(STRATEGY.reduce("MEAN", own, axis=None), data.mean(0))
    close(STRATEGY.reduce("SUM", own, axis=0), data.sum((0, 1)))
    uneven = tf.constant(data[RANK][: 1 + RANK])
    close(
        STRATEGY.reduce("MEAN", uneven, axis=0), np.concatenate([data[0][:1], data[1][:2]]).mean(0)
    )
    with raises(NotImplementedError, "distribute_datasets_from_function"):
        STRATEGY.experimental_distribute_dataset(tf.data.Dataset.range(8).batch(4))
    with raises(ValueError, "name one"):
        bps.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"])


def check_a_custom_loop_matches_one_process():
    with STRATEGY.scope():
        weights, optimizer = of_tensorflow.variables(RANK), sgd()
        average = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)

    def step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss([of_tensorflow.loss_of(weights, inputs, targets)])
        optimizer.apply(tape.gradient(loss, weights), weights)
        average.assign(float(RANK))

    def dataset(context):
        batches = [batch(number, [context.input_pipeline_id]) for number in range(4)]
        return tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*batches, strict=True))))

    run = tf.function(lambda data: STRATEGY.run(step, data))
    for data in STRATEGY.distribute_datasets_from_function(dataset):
        run(data)
    agree(weights, of_tensorflow.train(of_tensorflow.variables(), sgd(), RANKS))
    assert average.numpy() == 0.5


def check_layers_start_with_the_weights_of_rank_0_and_their_own_seeds():
    def weights(seed):
        layer = keras.layers.Dense(3, kernel_initializer=keras.initializers.HeNormal(seed))
        layer.build([None, 4])
        return layer.get_weights()

    with STRATEGY.scope():
        found = weights(1 + RANK)
        seeds = keras.layers.Dropout(0.5, seed=1 + RANK).seed_generator.state
    agree(found, weights(1), 0)
    assert bpsr.allgather_object(int(seeds.numpy()[0])) == [1, 2]


def check_fit_matches_one_process():
    reference = fit(model_with(sgd(), metrics=["mae"], run_eagerly=True), RANKS)
    for make in (sgd, lambda: bps.DistributedOptimizer(sgd())):
        with STRATEGY.scope():
            model = model_with(make(), metrics=["mae"])
        fit(model, [RANK], of_keras.callbacks.MetricAverageCallback())
        if RANK == 0:
            model.save("alone.keras")
        agree(model.get_weights(), reference.get_weights())
        for name in ("loss", "mae"):
            agree(model.history.history[name], reference.history.history[name])


def check_an_overflow_on_one_rank_skips_the_step_on_all():
    data = everyones("scaled", 3)
    with STRATEGY.scope():
        weights = tf.Variable(tf.zeros(3))
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 4.0)
    for gradient in (data[RANK] * (np.inf if RANK else 1), data[RANK]):
        STRATEGY.run(optimizer.apply, ([tf.constant(gradient)], [weights]))
    agree([weights], [-data.sum(0) / 2])
