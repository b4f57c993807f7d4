"""byteps.tensorflow: eagerly, in tf.function and in a Session."""

import time
from unittest import mock

import bpsr
import byteps.tensorflow as bps
import keras
import ml_dtypes
import numpy as np
import support
import tensorflow as tf
from bpsr._frameworks import lists
from bpsr._frameworks import weights as weights_module
from support import RANK, RANKS, SIZE, agree, batch, close, everyones, raises, same, values

v1 = tf.compat.v1
MODES = (lambda function: function, tf.function)


def loss_of(weights, inputs, targets):
    hidden = tf.tanh(inputs @ weights[0] + weights[1])
    return tf.reduce_mean(tf.square(hidden @ weights[2] + weights[3] - targets))


def variables(owner=0):
    return [tf.Variable(each) for each in support.first_weights(owner)]


def train(weights, optimizer, ranks, wrap=lambda tape: tape, mode=MODES[0]):
    @mode
    def step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = loss_of(weights, inputs, targets)
        optimizer.apply_gradients(zip(wrap(tape).gradient(loss, weights), weights, strict=True))

    for number in range(4):
        step(*batch(number, ranks))
    return weights


def sgd(**options):
    return keras.optimizers.SGD(0.1, momentum=0.9, **options)


def check_types_and_rules():
    floats = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
    for mode in MODES:
        total = mode(lambda x: bps.push_pull(x, op=bps.Sum))
        for dtype in (*floats, np.uint8, np.int32, np.int64):
            data = everyones(dtype, 3, 2, dtype=dtype)
            same(total(tf.constant(data[RANK])), data.astype(np.float64).sum(0).astype(dtype))
        for shape in [(), (0, 3), (300, 500)]:
            data = everyones(shape, *shape)
            close(mode(lambda x: bps.push_pull(x))(tf.constant(data[RANK])), data.mean(0))
    data = everyones("rules", 9)
    own = tf.Variable(data[RANK])
    same(bps.push_pull(own, op=bps.Max, name="most"), data.max(0))
    close(bps.push_pull(own, average=False), data.sum(0))
    close(bps.push_pull(own, enable_async=True), data.sum(0))
    narrow = data.astype(np.float16).astype(np.float32).mean(0).astype(np.float16)
    same(bps.push_pull(own, compression=bps.Compression.fp16), narrow.astype(np.float32))
    same(own, data[RANK])
    same(bps.push_pull(RANK - 1), np.int32(-1))


def check_shapes_are_kept_and_may_change():
    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def mean(x):
        result = bps.push_pull(x)
        assert result.shape.as_list() == [None, 2]
        return result

    for rows in (1, 4):
        data = everyones(rows, rows, 2)
        close(mean(data[RANK]), data.mean(0))


def check_push_pull_and_broadcast_have_gradients():
    xs, factors = everyones("x", 4), everyones("factors", 4)
    for mode in MODES:
        x = tf.constant(xs[RANK])
        for call, expected in [
            (lambda x: bps.push_pull(x), factors.mean(0)),
            (lambda x: bps.push_pull(x, op=bps.Sum), factors.sum(0)),
            (lambda x: bps.broadcast(x, 1), factors.sum(0) * (RANK == 1)),
        ]:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = mode(call)(x) * factors[RANK]
            close(tape.gradient(y, x), expected)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = bps.push_pull(x) ** 3
        slope = inner.gradient(y, x)
    close(outer.gradient(slope, x), 6 * xs.mean(0))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = bps.push_pull(x, op=bps.Max)
    with raises(NotImplementedError, "stop_gradient"):
        tape.gradient(y, x)


def check_hundreds_of_gradients():
    data = [everyones(number, 1 + number % 7) for number in range(300)]
    weights = [tf.Variable(each[RANK]) for each in data]

    def gradients():
        with bps.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.nn.l2_loss(tf.concat(weights, 0))
        return tape.gradient(loss, weights)

    for mode in MODES:
        agree(mode(gradients)(), [each.mean(0) for each in data])


def check_separate_calls_whose_inputs_come_in_another_order():
    data, factors = everyones("separate", 12, 3), everyones("their factors", 12, 3)
    heavy, rank = tf.constant(values("heavy", 200, 200)), tf.Variable(RANK)

    def late(x, number):
        """The ranks' graphs are the same, but other branches are slow, forwards and backwards."""
        side = tf.where((number + rank) % 3 == 0, 200, 1)
        part = heavy[:side, :side]
        return x + 1e-30 * tf.reduce_sum(part @ (part * x[0]))

    @tf.function
    def means(x):
        rows = [bps.push_pull(late(row, number)) for number, row in enumerate(tf.unstack(x))]
        return tf.stack([late(row, number + 1) for number, row in enumerate(rows)])

    x = tf.constant(data[RANK])
    for _ in range(3):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = means(x)
        close(y, data.mean(0))
        close(tape.gradient(y, x, tf.constant(factors[RANK])), factors.mean(0))


def check_tape_and_optimizer_match_one_process():
    reference = train(variables(), sgd(), RANKS)
    for mode in MODES:
        weights = variables(RANK)
        mode(lambda: bps.broadcast_variables(weights, 0))()  # noqa: B023
        agree(train(weights, sgd(), [RANK], bps.DistributedGradientTape, mode), reference)
        agree(train(variables(), bps.DistributedOptimizer(sgd()), [RANK], mode=mode), reference)
    summing = bps.DistributedOptimizer(keras.optimizers.SGD(0.1 / SIZE, 0.9), op=bps.Sum)
    agree(train(variables(), summing, [RANK]), reference)


def check_tape_keeps_structure_and_none():
    data = everyones("structure", 3)
    used, unused, watched = tf.Variable(data[RANK]), tf.Variable(1.0), tf.constant(data[RANK])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(watched)
        loss = tf.nn.l2_loss(used) + 3 * tf.nn.l2_loss(watched)
    tape = bps.DistributedGradientTape(tape, op=bps.Sum)
    found = tape.gradient(loss, {"a": used, "b": [unused, watched]})
    close(found["a"], data.sum(0))
    close(found["b"][1], 3 * data.sum(0))
    assert found["b"][0] is None and tape.gradient(loss, unused) is None
    same(tape.gradient(loss, unused, unconnected_gradients="zero"), np.float32(0))


def check_sparse_gradients():
    table = tf.Variable(values("table", 10, 3))
    rows = [[1, 4, 4], [4, 7, 0, 9, 2]]
    counts = np.bincount(sum(rows, []), minlength=10)[:, None]

    def gradient(as_dense):
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(tf.gather(table, rows[RANK]))
        return bps.DistributedGradientTape(tape, sparse_as_dense=as_dense).gradient(loss, table)

    for mode in MODES:
        for as_dense in (False, True):
            found = mode(gradient)(as_dense)
            assert isinstance(found, tf.IndexedSlices) != as_dense
            agree([tf.convert_to_tensor(found)], [counts * table.numpy() / SIZE])


def check_sparse_averages_stay_within_float16():
    least = float(np.finfo(np.float16).smallest_subnormal)
    rows = [[0, 1, 2, 2, 3, 3], [1, 0, 3]][RANK]
    own = [[least, 6e4, 6e4, 6e4, 6e4, 6e4], [6e4, least, -6e4]][RANK]
    sparse = tf.IndexedSlices(tf.constant(own, tf.float16), tf.constant(rows), tf.constant([5]))
    mean = bps.push_pull(sparse)
    assert isinstance(mean, tf.IndexedSlices)
    same(tf.convert_to_tensor(mean), np.array([least, 6e4, 6e4, 3e4, 0], np.float16))


def check_a_cast_to_float16_keeps_any_magnitude():
    data, fp16 = 1 + np.abs(everyones("cast", 4)), bps.Compression.fp16
    sizes = [1e-30, 1e-9, 4e4, 1e30]

    def combined(own, op):
        tensors = [own * size for size in sizes]
        repeated = tf.IndexedSlices(tensors[0], tf.zeros([4], tf.int32), tf.constant([1]))
        spoilt = tf.concat([tensors[1], [np.inf]], 0)
        given = [None, repeated, tf.constant([3]), tf.zeros([0]), spoilt, *tensors]
        return bps.grouped_push_pull(given, op=op, compression=fp16)

    for mode, op, ranks in [(MODES[0], bps.Sum, 1), (MODES[1], bps.Average, SIZE)]:
        absent, rows, count, _, spoilt, *found = mode(combined)(tf.constant(data[RANK]), op)
        expected = data.sum(0) / ranks
        close(np.array(found) / np.array(sizes)[:, None], [expected] * len(sizes), 1e-3)
        close(tf.convert_to_tensor(rows) / sizes[0], [expected.sum()], 1e-3)
        close(spoilt / sizes[1], [*expected, np.inf], 1e-3)
        assert absent is None and count.numpy() == [3 * SIZE // ranks]
    x = tf.constant(data[RANK])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = bps.push_pull(x, compression=fp16) * data[RANK] * 1e-9
    close(tape.gradient(y, x) * 1e9, data.mean(0), 1e-3)


def check_allgather_and_alltoall():
    splits = np.array([[2, 1], [0, 4]], np.int32)
    xs = [values(("rows", rank), splits[rank].sum(), 2) for rank in RANKS]
    blocks = [np.split(x, own[:1]) for x, own in zip(xs, splits, strict=True)]
    of_all = everyones("of all rows", 7, 2)
    of_own = [values(("of own rows", rank), splits[:, rank].sum(), 2) for rank in RANKS]
    returned = [np.split(of_own[rank], splits[:1, rank])[RANK] for rank in RANKS]
    x = tf.constant(xs[RANK])

    def both(x, splits):
        return bps.allgather(x), *bps.alltoall(x, splits, with_size=True, name="rows")

    for mode in MODES:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            joined, received, sizes = mode(both)(x, splits[RANK])
        same(joined, np.concatenate(xs))
        same(received, np.concatenate([each[RANK] for each in blocks]))
        same(sizes, splits[:, RANK])
        gradient = tape.gradient(joined, x, tf.constant(of_all[RANK]))
        close(gradient, np.split(of_all.mean(0), [3])[RANK])
        close(tape.gradient(received, x, tf.constant(of_own[RANK])), np.concatenate(returned))
    with raises(bpsr.Error, "refused" if RANK else "add up to the 3 rows"):
        bps.alltoall(x, [2, 2])
    with raises(bpsr.Error, r"recv_splits is \[2, 0\]" if RANK else "refused"):
        bps.alltoall(x, splits[RANK], [2, 0])
    with raises(bpsr.Error, r"shape \(1,\).* on rank 0, but .*\(2,\)"):
        bps.allgather(tf.ones([2 - RANK, 1 + RANK]))
    narrow = bps.alltoall(x, splits[RANK], splits[:, RANK], compression=bps.Compression.fp16)
    same(narrow, received.numpy().astype(np.float16).astype(np.float32))
    with tf.Graph().as_default(), v1.Session() as session:
        same(session.run(bps.allgather(RANK + 5)), np.array([5, 6], np.int32))


def check_broadcast_ignores_the_others_values():
    data = everyones("broadcast", 5)
    own = tf.Variable(data[RANK] if RANK == 1 else np.full(5, np.nan, np.float32))
    flag, count = tf.Variable(RANK == 1), tf.Variable(RANK + 2**40, dtype=tf.int64)
    same(bps.broadcast(own, 1), data[1])
    assert np.isnan(own).all() == (RANK != 1)
    bps.broadcast_variables(iter([own, flag, count]), 1)
    same(own, data[1])
    assert flag.numpy() and count.numpy() == 1 + 2**40
    bps.broadcast_variables([], 0)


def check_errors_reach_every_rank_and_the_next_call_works():
    one = tf.ones(2)
    with raises(bpsr.Error, r"shape \(2, 3\).* on rank 0, but .*\(3, 2\).* on rank 1"):
        bps.push_pull(tf.ones([2 + RANK, 3 - RANK]))
    with raises(bpsr.Error, r"rank 0\D*1\D*unnamed.0\D*rank 1\D*2 .*same tensors$"):
        bps.grouped_push_pull([one] * (1 + RANK))
    with raises(tf.errors.OpError, "tensor 1 is None.* with zeros"):
        tf.function(lambda: bps.grouped_push_pull([one, one if RANK else None]))()
    with raises(bpsr.Error if RANK else ValueError):
        bps.push_pull(one if RANK else "text")
    with raises(bpsr.Error, "" if RANK else "root_rank is 2"):
        bps.broadcast(one, 0 if RANK else 2)
    with raises(bpsr.Error):
        bps.grouped_push_pull([one, one], op=bps.Sum if RANK else bps.Average)
    rows = tf.IndexedSlices(one, tf.constant([0, 1]), tf.constant([3]))
    with raises(bpsr.Error, r"rank 0\D*AVG\D*rank 1\D*SUM"):
        bps.push_pull(rows, op=bps.Sum if RANK else bps.Average)
    with raises(bpsr.Error, "out of 3 .* on rank 0, but .* out of 4"):
        bps.push_pull(tf.IndexedSlices(one, rows.indices, tf.constant([3 + RANK])))
    with raises(bpsr.Error, "sparse integers"):
        bps.push_pull(tf.IndexedSlices(rows.indices, rows.indices, rows.dense_shape))
    with raises(ValueError, "momentum is 1.5"):
        bps.DistributedGradientTape(tf.GradientTape(), momentum=1.5)
    with raises(ValueError, "give op alone"):
        bps.push_pull(one, average=True, op=bps.Sum)
    with raises(RuntimeError, "broadcast_variables"):
        bps.broadcast_global_variables(0)
    for bad in ({"backward_passes_per_step": 2}, {"op": bps.Adasum}, {"compression_params": 3}):
        with raises(ValueError):
            bps.DistributedOptimizer(sgd(), **bad)
    with raises(ValueError, "pass an instance"):
        bps.DistributedOptimizer("sgd")
    same(bps.push_pull(one * RANK, op=bps.Sum), np.ones(2, np.float32))


def check_misplaced_arguments_are_refused():
    one = tf.ones(2)
    for what, call, *arguments in [
        ("scope", bps.push_pull, one, bps.Sum),
        ("scope", bps.push_pull, one, False),
        ("average", bps.push_pull, one, "", bpsr.Rule.SUM),
        ("device_dense", bps.push_pull, one, "", None, bps.Compression.fp16),
        ("average", bps.grouped_push_pull, [one], bps.Max),
        ("same_shape", bps.allgather, one, "rows"),
        ("scope", bps.alltoall, one, [1, 1], None, True),
        ("device_dense", bps.DistributedGradientTape, tf.GradientTape(), bps.Sum),
        ("name", bps.DistributedOptimizer, sgd(), bps.Compression.fp16),
    ]:
        with raises(ValueError, f"^{what} is .* by keyword"):
            call(*arguments)
    with raises(ValueError, "a dict was given"):
        bps.grouped_push_pull({"a": one})
    with raises(ValueError if RANK else bpsr.Error):
        bps.push_pull(one, bps.Sum if RANK else "")
    same(bps.push_pull(one, "scope", False, "/cpu:0"), np.full(2, SIZE, np.float32))


def check_a_skipped_step_is_suggested():
    optimizer, weights = bps.DistributedOptimizer(sgd()), tf.Variable(1.0)

    def skip_a_step(name):
        if RANK == 0:
            optimizer.apply([tf.constant(1.0)], [weights])
        bps.push_pull(1.0, name=name)

    with raises(bpsr.Error, r"rank 0\D*gradients\D*rank 1 .*same steps"):
        skip_a_step(None)
    late = mock.patch(
        "bpsr._elementwise.push_pull", side_effect=bpsr.Error("", bpsr.Status.TIMEOUT)
    )
    with late, raises(bpsr.Error, f"waiting in a {'push-pull' if RANK else 'step'}"):
        skip_a_step("loss")


def check_jit_compile_says_what_to_change():
    data = everyones("xla", 3)
    x = tf.constant(data[RANK])
    with raises(ValueError, "jit_compile=False"):
        tf.function(lambda x: bps.push_pull(x), jit_compile=True)(x)
    square = tf.function(lambda x: x * x, jit_compile=True)
    close(tf.function(lambda x: bps.push_pull(square(x)))(x), (data * data).mean(0))


def train_in_session(wrap, ranks, nesterov=False, hooks=()):
    with tf.Graph().as_default():
        weights = variables(RANK if hooks else 0)
        feeds = v1.placeholder(tf.float32, [None, 6]), v1.placeholder(tf.float32, [None, 3])
        optimizer = wrap(v1.train.MomentumOptimizer(0.1, 0.9, use_nesterov=nesterov))
        loss = loss_of(weights, *feeds)
        step, mean_loss = optimizer.minimize(loss), bps.push_pull(loss) if hooks else loss
        assert optimizer.get_slot_names() == ["momentum"]
        with v1.train.MonitoredSession(hooks=hooks) as session:
            for number in range(4):
                feed = dict(zip(feeds, batch(number, ranks), strict=True))
                last, _ = session.run([mean_loss, step], feed)
            return [*session.run(weights), last]


def check_a_session_matches_one_process():
    hooks = [bps.BroadcastGlobalVariablesHook(0)]
    found = train_in_session(bps.DistributedOptimizer, [RANK], hooks=hooks)
    agree(found, train_in_session(lambda plain: plain, RANKS))


def check_a_session_may_run_its_calls_in_any_order():
    data, run_all = everyones("concurrent", 2, 3), lists.run_all

    def late_on_one_rank(entries, start):
        time.sleep(0.2 * ((entries[0].form == lists.describe(np.float32, [1])) == RANK))
        return run_all(entries, start)

    config = v1.ConfigProto(inter_op_parallelism_threads=4, use_per_session_threads=True)
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        shared, own = tf.Variable(tf.ones(3)), [tf.Variable(tf.ones(1 + n)) for n in range(2)]
        optimizer = bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        pairs = [
            optimizer.compute_gradients(tf.reduce_sum(shared * factors) + each[0], [each, shared])
            for factors, each in zip(data[RANK], own, strict=True)
        ]
        session.run(v1.global_variables_initializer())
        with mock.patch.object(lists, "run_all", late_on_one_rank):
            close(session.run([each[1][0] for each in pairs]), data.mean(0))


def check_gradients_that_the_optimizer_did_not_compute_are_averaged():
    def optimizer():
        return v1.train.MomentumOptimizer(0.1, 0.9)

    found = train(variables(), bps.DistributedOptimizer(optimizer()), [RANK])
    agree(found, train(variables(), optimizer(), RANKS))
    data = everyones("mixed", 3)
    for op, rate in [(bps.Average, 1), (bps.Sum, 0.5)]:
        mixed = bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(rate), op=op)
        first, second = tf.Variable(tf.zeros(3)), tf.Variable(tf.zeros(3))
        ((mean, _),) = mixed.compute_gradients(lambda: first * data[RANK], [first])  # noqa: B023
        mixed.apply_gradients([(mean * 1, first), (tf.constant(data[RANK]), second)])
        mixed.apply_gradients([(mean if op is bps.Sum else tf.constant(data[RANK]), first)])
        agree([first, second], [-2 * data.mean(0), -data.mean(0)])


def check_requested_momentum_is_applied_once():
    def moving(optimizer):
        return bps.DistributedOptimizer(optimizer, compression_params=support.NESTEROV_ONLY)

    def tape_with_momentum(tape):
        return bps.DistributedGradientTape(tape, momentum=0.9)

    reference = train(variables(), sgd(nesterov=True), RANKS)
    agree(train(variables(), moving(sgd()), [RANK], mode=tf.function), reference)
    agree(train(variables(), keras.optimizers.SGD(0.1), [RANK], tape_with_momentum), reference)
    agree(train_in_session(moving, [RANK])[:-1], reference)


def check_compression_reaches_gradients_alone():
    data = everyones("compressed", support.LARGE)
    first, second = tf.Variable(data[RANK]), tf.Variable(data[RANK])

    def gradient(variable, **options):
        with bps.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            loss = tf.nn.l2_loss(variable)
        return tape.gradient(loss, variable).numpy()

    with support.another_job(BPSR_COMPRESSION="topk:0.01"), support.gradient_calls() as calls:
        close(bps.push_pull(first), data.mean(0))
        sent = gradient(first)
        assert support.is_top_hundredth(sent)
        # Each variable has its own residual, which outlives the tape.
        same(gradient(second), sent)
        assert (gradient(first, learning_rate=tf.constant(0.5)) != sent).any()
        close(gradient(first, compression_params="none"), data.mean(0))
    assert [call.get("learning_rate") for call in calls] == [None, None, 0.5, None]


def check_variables_as_arguments_are_refused_where_they_have_state():
    data = everyones("arguments", 3)

    def gradient(variable, params, momentum=0):
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(variable)
        tape = bps.DistributedGradientTape(tape, compression_params=params, momentum=momentum)
        return tape.gradient(loss, variable)

    traced, own = tf.function(gradient, autograph=False), tf.Variable(data[RANK])
    for params in (None, "bf16", "topk:0.5, ef=0"):
        close(traced(own, params), data.mean(0))
    for stateful in [("onebit",), ("int8,ef=1",), (None, 0.9)]:
        with raises(ValueError, "takes variables as arguments"):
            traced(own, *stateful)
    with raises(ValueError, "takes variables as arguments"):
        tf.function(lambda given: tf.function(lambda: gradient(given, "onebit"))())(own)
    model = tf.Module()
    model.weight = own
    close(tf.function(lambda model: gradient(model.weight, "onebit"))(model), data.mean(0))


def check_asynchronous_training():
    start = everyones("apart", 7)[RANK]
    with support.another_job(BYTEPS_ENABLE_ASYNC="1"):
        for mode in MODES:
            weights, optimizer = tf.Variable(start), keras.optimizers.SGD(1.0)
            bps.DistributedOptimizer(optimizer)
            step = mode(lambda g: optimizer.apply([tf.constant(0.0) + g], [weights]))  # noqa: B023
            support.train_apart(step, weights.numpy, optimizer.pull_weights, weights.assign)
        optimizer = bps.DistributedOptimizer(keras.optimizers.SGD(1.0))
        with raises(ValueError, "takes variables as arguments"):
            tf.function(lambda given: optimizer.apply([tf.ones(7)], [given]))(weights)
        with tf.Graph().as_default(), v1.Session() as session:
            weights, fed = tf.Variable(start), v1.placeholder(tf.float32, [7])
            optimizer = bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
            step = optimizer.minimize(tf.reduce_sum(weights * fed))
            session.run(weights.initializer)
            support.train_apart(
                lambda g: session.run(step, {fed: g}),
                lambda: session.run(weights),
                lambda: session.run(optimizer.pull_weights()),
                lambda value: session.run(weights.assign(value)),
            )


def check_asynchronous_steps_of_a_session_may_come_in_any_order():
    data, trade = everyones("two optimizers", 2, 3), weights_module.trade

    def late_on_one_rank(entries):
        time.sleep(0.2 * (len(entries) == 1 + RANK))
        return trade(entries)

    config = v1.ConfigProto(inter_op_parallelism_threads=4, use_per_session_threads=True)
    job = support.another_job(BYTEPS_ENABLE_ASYNC="1")
    with job, tf.Graph().as_default(), v1.Session(config=config) as session:
        weights, fed = [tf.Variable(tf.zeros(3)) for _ in range(3)], v1.placeholder(tf.float32)
        optimizer = bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        losses = fed[0] * weights[0], fed[1] * (weights[1] + weights[2])
        steps = [optimizer.minimize(tf.reduce_sum(loss)) for loss in losses]
        session.run(v1.global_variables_initializer())
        with mock.patch.object(weights_module, "trade", late_on_one_rank):
            session.run(steps, {fed: data[RANK]})
        bpsr.barrier()
        session.run(steps, {fed: 0 * data[RANK]})
        close(session.run(weights), -data.sum(0)[[0, 1, 1]])


def check_steps_that_were_never_pulled_are_reported():
    def train():
        weights = tf.Variable(tf.zeros(3))
        optimizer = bps.DistributedOptimizer(keras.optimizers.SGD(1.0))
        return lambda: optimizer.apply([tf.ones(3)], [weights])

    support.reports_unpulled_steps(train)


def check_a_traced_function_outlives_its_job():
    data = everyones("again", 3)
    mean = tf.function(lambda: bps.push_pull(data[RANK]))
    close(mean(), data.mean(0))
    if RANK == 0:
        with raises(tf.errors.OpError, "rank 1"):
            mean()
    bps.suspend()
    assert (bps.rank(), bps.size(), bps.local_rank(), bps.local_size()) == (RANK, SIZE) * 2
    with raises(ValueError, "call init"):
        bps.push_pull(1.0)
    bps.resume(1, 0)
    assert (bps.rank(), bps.size(), bps.local_rank(), bps.local_size()) == (RANK, SIZE) * 2
    close(mean(), data.mean(0))


def check_the_example():
    support.example_learns("tensorflow_byteps.py")
