"""byteps.mxnet."""

import functools
import pickle
import time
import warnings
from unittest import mock

import bpsr
import byteps.mxnet as bps
import mxnet as mx
import numpy as np
import support
from support import RANK, RANKS, SIZE, agree, batch, close, everyones, raises, same, values

SGD = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def array(data):
    return mx.nd.array(data, dtype=data.dtype)


def blank_network(contexts=None):
    net = mx.gluon.nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(mx.gluon.nn.Dense(8, "tanh"), mx.gluon.nn.Dense(3))
    net.initialize(mx.init.Normal(0.5), ctx=contexts)
    return net


def network(owner=0, contexts=None):
    return load(blank_network(contexts), owner)


def load(net, owner):
    for param, data in zip(
        net.collect_params().values(), support.first_weights(owner), strict=True
    ):
        param.set_data(array(data.T))
    return net


def weights_of(net):
    return [param.list_data()[-1].asnumpy() for param in net.collect_params().values()]


def backward(net, step, ranks, context=None):
    inputs, targets = (
        array(each).as_in_context(context or mx.cpu()) for each in batch(step, ranks)
    )
    with mx.autograd.record():
        loss = mx.gluon.loss.L2Loss()(net(inputs), targets)
    loss.backward()


def train(net, trainer, ranks, steps=range(4)):
    for step in steps:
        backward(net, step, ranks)
        trainer.step(5 * len(ranks))
    return weights_of(net)


def one_process(optimizer="sgd", options=SGD):
    net = network()
    return train(net, mx.gluon.Trainer(net.collect_params(), optimizer, dict(options)), RANKS)


def check_push_pull_works_in_place():
    for dtype in (np.float16, np.float32, np.float64, np.uint8, np.int8, np.int32, np.int64):
        for shape in [(1,), (30, 5, 7)]:
            data = everyones((dtype, shape), *shape, dtype=dtype)
            tensor = array(data[RANK])
            bps.byteps_declare_tensor("tensor")
            assert bps.byteps_push_pull(tensor, name="tensor", is_average=False) is None
            same(tensor.asnumpy(), data.astype(np.float64).sum(0).astype(dtype))
    data = everyones("view", 4, 3)
    whole = array(data[RANK])
    bps.byteps_push_pull(whole[1:3])
    close(whole.asnumpy(), np.concatenate([data[RANK, :1], data.mean(0)[1:3], data[RANK, 3:]]))
    sparse = array(data[RANK]).tostype("row_sparse")
    bps.byteps_push_pull(sparse)
    close(sparse.asnumpy(), data.mean(0))


def check_push_pull_keeps_the_engines_order():
    data = everyones("order", 300, 300)
    square = mx.nd.dot(array(data[RANK]), array(data[RANK]))
    before, quick = square * 1, array(data[RANK])
    # The second is ready first on one rank only, and has the same name.
    late = quick if RANK else mx.nd.elemwise_add(quick, 0 * square)
    bps.byteps_push_pull(square, name="twice")
    bps.byteps_push_pull(late, name="twice")
    after = square * 2
    close(before.asnumpy(), data[RANK] @ data[RANK], 1e-3)
    close(after.asnumpy(), 2 * (data @ data).mean(0), 1e-3)
    close(late.asnumpy(), data.mean(0))


def check_hundreds_of_names_in_any_order():
    data = [everyones(number, 1 + number % 7) for number in range(200)]
    tensors = [array(each[RANK]) for each in data]
    for number in range(200) if RANK else reversed(range(200)):
        bps.byteps_push_pull(tensors[number], name=f"many {number}", priority=-number)
    agree([each.asnumpy() for each in tensors], [each.mean(0) for each in data])


def check_errors_reach_every_rank_and_the_next_call_works():
    tensor = mx.nd.ones(2 + RANK)
    bps.byteps_push_pull(tensor, name="bad")
    with raises(ValueError, "rank 1 submitted a push-pull .avg. of 3 float32"):
        tensor.wait_to_read()
    tensor = mx.nd.ones(2)
    with raises(ValueError, "rank 0.s call was refused" if RANK else "pass an NDArray"):
        bps.byteps_push_pull(tensor if RANK else [1, 1], name="bad")
        tensor.wait_to_read()
    with raises(bpsr.Error, "parameter_a.* on rank 0, but .*parameter_b"):
        bps.broadcast_parameters({"ab"[RANK]: mx.nd.ones(2)})
    bps.byteps_push_pull(tensor := mx.nd.ones((2 + RANK, 3 - RANK)), name="bad")
    with raises(ValueError, "shape"):
        tensor.wait_to_read()
    for misplaced in [(False,), ("loss",), (0, 0, False), (0, 0, None, "sum")]:
        with raises(ValueError, "by keyword"):
            bps.byteps_push_pull(mx.nd.ones(2), *misplaced)
    with raises(ValueError, "dict of NDArrays"):
        bps.broadcast_parameters([mx.nd.ones(2)])
    with raises(ValueError, "'k'"):
        bps.DistributedTrainer([], "sgd", compression_params={"compressor": "topk"})
    tensor = mx.nd.ones(2) * RANK
    bps.byteps_push_pull(tensor, name="bad")
    close(tensor.asnumpy(), [0.5, 0.5])


def check_a_call_that_mxnet_skips_fails_its_peers():
    # A negative deviation fails in the engine, after the call has returned.
    doomed = mx.nd.random.normal(0, -1, 2) if RANK else mx.nd.ones(2)
    bps.byteps_push_pull(doomed, name="skipped")
    if RANK:
        with raises(mx.MXNetError, "scale"):
            doomed.wait_to_read()
        bps.byteps_push_pull(later := mx.nd.ones(2) * 3, name="skipped")
    else:
        with raises(ValueError, "rank 1.s call was refused"):
            doomed.wait_to_read()
        bps.byteps_push_pull(later := mx.nd.ones(2) * 5, name="skipped")
    close(later.asnumpy(), [4, 4])


def check_broadcast_ignores_the_others_values():
    data = everyones("broadcast", 5)
    params = {"w": array(data[1]) * (1 if RANK else np.nan), "n": array(np.array([RANK + 2**40]))}
    bps.broadcast_parameters(params if RANK else dict(reversed(params.items())), root_rank=1)
    same(params["w"].asnumpy(), data[1])
    assert params["n"].asscalar() == 1 + 2**40


def check_the_trainer_matches_one_process():
    for optimizer, options in [
        ("sgd", SGD),
        ("adam", {"rescale_grad": 0.5, "clip_gradient": 0.05}),
    ]:
        net = network(RANK)
        net.hybridize()
        trainer = bps.DistributedTrainer(net.collect_params(), optimizer, dict(options))
        agree(train(net, trainer, [RANK]), one_process(optimizer, options))
    net = network()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrapped = bps.DistributedOptimizer(mx.optimizer.SGD(**SGD))
        trainer = bps.DistributedTrainer(list(net.collect_params().values()), wrapped)
    assert "averages the gradients itself" in str(caught[0].message)
    for step in range(4):
        backward(net, step, [RANK])
        trainer.allreduce_grads()
        trainer.update(5)
    agree(weights_of(net), one_process())


def with_shapes(net):
    net(array(batch(0, [0])[0]))
    return net


def weights_from(owner):
    return [each.T for each in support.first_weights(owner)]


def check_the_root_alone_may_load_parameters():
    for is_loaded_first in (True, False):
        net = blank_network()
        if RANK == 1 and is_loaded_first:
            with_shapes(load(net, 0))
        trainer = bps.DistributedTrainer(net.collect_params(), "sgd", dict(SGD), root_rank=1)
        if is_loaded_first:
            agree(weights_of(net), weights_from(0), 0)
        elif RANK == 1:
            with_shapes(load(net, 0))
            trainer.save_states("alone")
        agree(train(net, trainer, [RANK]), one_process())


def check_a_rank_may_meet_its_parameters_in_another_order():
    blocks = mx.gluon.nn.Sequential()
    blocks.add(*(mx.gluon.nn.Dense(1, use_bias=False) for _ in range(3)))
    blocks.initialize(mx.init.Constant(1 + RANK))
    trainer = bps.DistributedTrainer(blocks.collect_params(), "sgd", {"learning_rate": 1})
    with mx.autograd.record():
        loss = sum(blocks[n](mx.nd.ones((1, 1))) ** 2 for n in ([2, 1] if RANK else [0]))
    loss.backward()
    trainer.step(1)
    agree(weights_of(blocks), [0, 0, 0])


def check_broadcast_of_a_parameter_dict():
    early, late = with_shapes(network(RANK)), network(RANK)
    late.hybridize()
    for net in (early, late):
        bps.broadcast_parameters(net.collect_params(), 1)
    agree(weights_of(early), weights_from(1), 0)
    agree(weights_of(with_shapes(late)), weights_from(1), 0)
    params = {f"dense{9 + RANK + n}": mx.gluon.Parameter("w", shape=(1,)) for n in range(2)}
    for number, param in enumerate(params.values()):
        param.initialize(mx.init.Constant(number + 2 * RANK))
    bps.broadcast_parameters(params)
    assert [each.data().asscalar() for each in params.values()] == [0, 1]
    with raises(bpsr.Error, "have 1, 2 parameters"):
        bps.broadcast_parameters(dict(list(params.items())[: 1 + RANK]))


def check_a_rank_with_two_devices():
    contexts = [mx.cpu(0), mx.cpu(1)]
    net, reference = network(contexts=contexts), network()
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", dict(SGD))
    plain = mx.gluon.Trainer(reference.collect_params(), "sgd", dict(SGD))
    for step in range(3):
        for number, context in enumerate(contexts):
            backward(net, step, [2 * RANK + number], context)
        trainer.step(10)
    agree(weights_of(net), train(reference, plain, range(2 * SIZE), range(3)))


def check_convolutions_sparse_gradients_and_unused_parameters():
    def trained(kind, ranks):
        mx.random.seed(0)
        blocks = mx.gluon.nn.Sequential(prefix="blocks_")
        with blocks.name_scope():
            blocks.add(mx.gluon.nn.Conv2D(16, 3, in_channels=16))
            blocks.add(mx.gluon.nn.Embedding(9, 2, sparse_grad=True), mx.gluon.nn.Embedding(2, 2))
        blocks.initialize()
        convolution, table, sometimes = blocks
        trainer = kind(blocks.collect_params(), "sgd", {"learning_rate": 0.1})
        for step in range(3):
            images = {rank: array(values((step, rank), 2, 16, 5, 5)) for rank in ranks}
            convolution(
                images[ranks[0]]
            ).wait_to_read()  # Inference puts weights in MKL-DNN's order.
            with mx.autograd.record():
                losses = [convolution(images[rank]).square().mean() for rank in ranks]
                losses.append(table(mx.nd.array([step + 3 * rank for rank in ranks])).sum())
                losses += [sometimes(mx.nd.ones(1)).sum()] if step in ranks else []
            mx.autograd.backward(losses)
            trainer.step(len(ranks), ignore_stale_grad=True)
        return weights_of(blocks)

    agree(trained(bps.DistributedTrainer, [RANK]), trained(mx.gluon.Trainer, RANKS))


def fit_module(optimizer, ranks, owner=0, pull=False):
    hidden = mx.sym.tanh(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8, name="a"))
    output = mx.sym.FullyConnected(hidden, num_hidden=3, name="b")
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(output, name="softmax"))
    inputs, targets = map(np.concatenate, zip(*(batch(n, ranks) for n in range(4)), strict=True))
    names = ("a_weight", "a_bias", "b_weight", "b_bias")
    params = {n: array(w.T) for n, w in zip(names, support.first_weights(owner), strict=True)}
    bps.broadcast_parameters(params)
    optimizer.rescale_grad = 1 / (5 * len(ranks))
    data = mx.io.NDArrayIter(inputs, targets, 5 * len(ranks))
    module.fit(data, None, "mse", kvstore=None, optimizer=optimizer, arg_params=params, num_epoch=1)
    if pull:
        bpsr.join()
        optimizer.pull_weights(module)
    return [module.get_params()[0][name].asnumpy() for name in names]


def check_the_optimizer_matches_one_process():
    for make in (lambda: mx.optimizer.SGD(**SGD), mx.optimizer.Adam):
        optimizer = bps.DistributedOptimizer(make())
        agree(fit_module(optimizer, [RANK], RANK), fit_module(make(), RANKS))
        assert optimizer.num_update == 4
    optimizer = pickle.loads(pickle.dumps(bps.DistributedOptimizer(mx.optimizer.SGD())))
    optimizer.set_learning_rate(2.0)
    data, weight = everyones("single", 3), mx.nd.zeros(3)
    optimizer.update(0, weight, array(data[RANK]), optimizer.create_state(0, weight))
    agree([weight.asnumpy()], [-2 * data.mean(0)])


def check_requested_momentum_is_applied_once():
    options, moving = {"learning_rate": 0.1, "momentum": 0.9}, support.NESTEROV_ONLY
    net = network()
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", options, 0, moving)
    agree(train(net, trainer, [RANK]), one_process("nag", options))
    assert trainer.optimizer.momentum == options["momentum"] == 0.9
    optimizer = bps.DistributedOptimizer(mx.optimizer.SGD(**options), compression_params=moving)
    agree(fit_module(optimizer, [RANK]), fit_module(mx.optimizer.NAG(**options), RANKS))


def one_parameter(start, optimizer, options, params=None):
    """Gives it, and a function that makes a step with a gradient."""
    param = mx.gluon.Parameter("w", shape=start.shape, dtype=start.dtype)
    param.initialize()
    param.set_data(array(start))
    trainer = bps.DistributedTrainer([param], optimizer, options, compression_params=params)

    def step(gradient, batch_size=1):
        with mx.autograd.record():
            loss = param.data() * array(gradient)
        loss.backward()
        trainer.step(batch_size)

    return param, step


def check_averages_stay_within_float16():
    """The float32 copy of the weights shows steps that float16 can't."""
    sums = np.array([[1e-4, 3e-4, 6e4, 0], [1e-4, 1e-4, 6e4, 2e-4]], np.float16)
    options = {"learning_rate": 1, "multi_precision": True}
    for sizes, kept in [((4096, 4096), 4), ((4096, 1), 2), ((3, 4096), 2), ((4096, 4000), 4)]:
        means = (sums[:, :kept] / np.array(sizes, np.float64)[:, None]).mean(0)
        param, step = one_parameter(np.zeros(kept, np.float16), "sgd", options)
        step(sums[RANK, :kept], sizes[RANK])
        optimizer = mx.optimizer.SGD(rescale_grad=1 / sizes[RANK], **options)
        updater = mx.optimizer.get_updater(bps.DistributedOptimizer(optimizer))
        updater(0, array(sums[RANK, :kept]), mx.nd.zeros(kept, dtype=np.float16))
        assert optimizer.rescale_grad == 1 / sizes[RANK]
        for each in (param._trainer._updaters[0], updater):
            agree([each.states[0][1].asnumpy() / means], [-np.ones(kept)], 2e-3)


def check_ranks_may_have_batches_of_different_sizes():
    data, zeros = everyones("uneven", 5), np.zeros(5, np.float32)
    param, step = one_parameter(zeros, "sgd", {"learning_rate": 1})
    step(data[RANK], 3 + 4 * RANK)
    agree([param.data().asnumpy()], [-(data[0] / 3 + data[1] / 7) / 2])
    param.set_data(array(zeros))
    with mx.autograd.record():
        (param.data() * array(data[RANK])).backward()
    param._trainer.allreduce_grads()
    param._trainer.update(3 + 4 * RANK)
    agree([param.data().asnumpy()], [-data.sum(0) / 10])


def check_compression_params():
    data, zeros = everyones("compressed", support.LARGE), np.zeros(support.LARGE, np.float32)

    def stepped(optimizer, options, params, start=zeros, gradient=data[RANK]):
        param, step = one_parameter(start, optimizer, options, params)
        step(gradient, 4)
        agree([param.data().asnumpy()], [param.data().asnumpy()])
        return param.data().asnumpy()

    topk = {"compressor": "topk", "k": 0.01, "ef": "vanilla", "momentum": "nesterov"}
    with support.gradient_calls() as calls:
        assert support.is_top_hundredth(
            stepped("sgd", {"learning_rate": 0.25, "momentum": 0.5}, topk)
        )
        stepped("sgd", dict(SGD), "topk:0.01")
        stepped("adam", {}, topk)
    sent = [(call.get("momentum"), call.get("learning_rate")) for call in calls]
    assert sent == [(0.5, 0.25), (None, None), (None, None)]
    # The decay is as strong as the momentum would have made it.
    close(stepped("sgd", dict(SGD), topk, zeros + 1, zeros), zeros + 1 - 0.1 * 0.01 / (1 - 0.9))
    # The ranks share a machine, so they are summed first.
    close(stepped("sgd", {"learning_rate": 1}, {"compressor": "onebit"}), -np.sign(data.sum(0)))
    halves = stepped("sgd", {"learning_rate": 1}, {"fp16": True})
    close(halves, -data.mean(0) / 4, 2e-3)
    same(4 * halves, (4 * halves).astype(np.float16).astype(np.float32))
    tensor = array(data[RANK])
    bps.byteps_declare_tensor("few", byteps_compressor_type="topk", byteps_compressor_k="0.01")
    bps.byteps_push_pull(tensor, name="few")
    assert support.is_top_hundredth(tensor.asnumpy())
    bps.byteps_declare_tensor("fast", byteps_momentum_type="nesterov", byteps_momentum_mu="0.5")
    bps.byteps_push_pull(small := array(data[RANK, :9]), name="fast")
    close(small.asnumpy(), 1.5 * data[:, :9].mean(0))
    narrow, context = bps.Compression.fp16.compress(tensor)
    assert narrow.dtype == np.float16
    assert bps.Compression.fp16.decompress(narrow, context).dtype == np.float32


def check_asynchronous_training():
    start = everyones("apart", 7)[RANK]
    with support.another_job(BYTEPS_ENABLE_ASYNC="1"):
        weight = array(start)
        optimizer = bps.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1))
        updater = mx.optimizer.get_updater(optimizer)
        support.train_apart(
            lambda gradient: updater(0, array(gradient), weight),
            weight.asnumpy,
            lambda: optimizer.pull_weights(None),
            lambda value: array(value).copyto(weight),
        )
        param, step = one_parameter(start, "sgd", {"learning_rate": 1})
        pull, assign = param._trainer.pull_weights, lambda value: param.set_data(array(value))
        support.train_apart(step, lambda: param.data().asnumpy(), pull, assign)
        held = param.data().asnumpy()
        lost = mock.patch("bpsr._frameworks.weights.trade", side_effect=bpsr.Error("lost"))
        with lost, raises(bpsr.Error, "lost"):
            step(start)
        close(param.data().asnumpy(), held - start)
        with raises(ValueError, "drop compression_params"):
            one_parameter(start, "sgd", {}, "int8")[1](start)
        optimizer = bps.DistributedOptimizer(mx.optimizer.SGD(learning_rate=0.1))
        pulled = fit_module(optimizer, [RANK], pull=True)
        agree(pulled, pulled)


def check_a_broadcast_neither_repeats_nor_undoes_an_asynchronous_step():
    data = everyones("asynchronous", 3)
    with support.another_job(BYTEPS_ENABLE_ASYNC="1"):
        param, step = one_parameter(np.zeros(3, np.float32), "sgd", {"learning_rate": 1})
        step(np.zeros(3, np.float32))
        for root in RANKS:
            for turn in RANKS:
                if turn == RANK:
                    step(data[RANK])
                bpsr.barrier()
            bps.broadcast_parameters({"weights": param.data()}, root)
        bpsr.barrier()
        param._trainer.pull_weights()
        bpsr.barrier()
        param._trainer.pull_weights()
        close(param.data().asnumpy(), -SIZE * data.sum(0))


def check_steps_that_were_never_pulled_are_reported():
    ones = np.ones(3, np.float32)
    support.reports_unpulled_steps(
        lambda: functools.partial(one_parameter(ones, "sgd", {})[1], ones)
    )


def check_ranks_with_different_bounds_are_told_at_once():
    start = values("bounds", 7)
    job = support.another_job(BYTEPS_ENABLE_ASYNC="1", BPSR_STALENESS=str(2 * RANK))
    with job, raises(bpsr.Error, r"unbounded\D*rank\D*2"):
        one_parameter(start, "sgd", {})[1](start)


def check_leaving_waits_for_push_pulls():
    data = everyones("leaving", 3)
    tensor = array(data[RANK])
    time.sleep(0.3 * RANK)
    bps.byteps_push_pull(tensor, name="leaving")
    bps.shutdown()
    bps.init()
    close(tensor.asnumpy(), data.mean(0))
    bps.byteps_push_pull(mx.nd.ones(2 + RANK), name="unread")
    with raises(ValueError, "unread"):
        bps.shutdown()
    assert not bpsr.is_initialized()
    bps.init()


def check_classes_have_public_names():
    support.classes_have_public_names(bps)


def check_the_example():
    support.example_learns("mxnet_byteps.py")
