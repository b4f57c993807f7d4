"""Compression's state among the states that MXNet saves."""

import functools
import pathlib
import pickle
import pickletools

import bpsr
import byteps.mxnet as bps
import compressed_runs as runs
import mxnet as mx
import numpy as np
from bpsr._compression import Choice
from bpsr._mxnet import updaters
from mxnet.contrib.amp import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from support import LARGE, RANK, agree, raises, same

SGD = {"learning_rate": 0.125, "momentum": 0.5}


class Trained:
    """unscales and splits are the two ways in which a script gets at its gradients to clip them."""

    def __init__(self, params, is_scaled=False, unscales=False, splits=False, **options):
        self.param = mx.gluon.Parameter("w", shape=LARGE, init="zeros")
        self.param.initialize()
        self.is_scaled, self.unscales, self.splits = is_scaled, unscales, splits
        arguments = [self.param], "sgd", SGD | options
        if params is None:
            self.trainer = mx.gluon.Trainer(*arguments, kvstore=None)
        else:
            self.trainer = bps.DistributedTrainer(*arguments, compression_params=params)
        if is_scaled:  # As amp.init_trainer, whose amp.init would change every operator.
            self.trainer._amp_loss_scaler = LossScaler()
            self.trainer._amp_loss_scaler._scale_seq_len = 2
            self.trainer._amp_original_scale = self.trainer._scale

    def step(self, gradient, batch_size=4):
        with mx.autograd.record():
            loss = self.param.data() * mx.nd.array(gradient * batch_size)
            if self.is_scaled:
                with amp.scale_loss(loss, self.trainer) as scaled:
                    loss = scaled
        loss.backward()
        if self.unscales:
            amp.unscale(self.trainer)
        if self.splits:
            self.trainer.allreduce_grads()
            self.trainer.update(batch_size)
        else:
            self.trainer.step(batch_size)

    def weights(self):
        return self.param.data().asnumpy()

    def save(self, path):
        np.save(path, self.weights())
        self.trainer.save_states(path)

    def load(self, path):
        self.param.set_data(mx.nd.array(np.load(f"{path}.npy")))
        self.trainer.load_states(path)


class Updated:
    """As a Module steps, and saves its optimizer's states."""

    def __init__(self, params, dumps_optimizer=False):
        optimizer, self.dumps_optimizer = mx.optimizer.SGD(**SGD), dumps_optimizer
        if params is not None:
            optimizer = bps.DistributedOptimizer(optimizer, compression_params=params)
        self.updater, self.own = mx.optimizer.get_updater(optimizer), mx.nd.zeros(LARGE)

    def step(self, gradient):
        self.updater(0, mx.nd.array(gradient), self.own)

    def weights(self):
        return self.own.asnumpy()

    def save(self, path):
        np.save(path, self.weights())
        pathlib.Path(path).write_bytes(self.updater.get_states(self.dumps_optimizer))

    def load(self, path):
        self.own = mx.nd.array(np.load(f"{path}.npy"))
        self.updater.set_states(pathlib.Path(path).read_bytes())


def check_states_resume_bit_for_bit():
    runs.resumes_bit_for_bit(Trained)
    runs.resumes_bit_for_bit(Updated)
    runs.resumes_bit_for_bit(functools.partial(Updated, dumps_optimizer=True), [runs.NESTEROV])


def check_the_optimizers_pickle_has_the_state():
    run, copied = Updated(runs.NESTEROV), Updated(None)
    copied.own[:] = runs.trained(run, range(2))
    copied.updater = mx.optimizer.get_updater(pickle.loads(pickle.dumps(run.updater.optimizer)))
    same(runs.trained(copied, range(2, 4)), runs.trained(run, range(2, 4)))


def check_a_pickle_of_release_0_1_loads():
    for asked, factor in [(None, 1), (True, 1.5)]:
        choice, run = Choice.__new__(Choice), Updated(None)
        vars(choice).update(text="none", move_momentum=asked)
        choice = pickle.loads(pickle.dumps(choice))
        optimizer = bps.DistributedOptimizer.__new__(bps.DistributedOptimizer)
        optimizer.__setstate__(
            {"_optimizer": mx.optimizer.SGD(**SGD), "_choice": choice, "_traded": {}}
        )
        run.updater = mx.optimizer.get_updater(optimizer)
        agree([runs.trained(run, range(1))], [-0.125 * factor * runs.random(0).mean(0)])


def check_saved_states_need_no_bpsr():
    run, plain = Trained("topk:0.01"), Trained(None)
    runs.trained(run, range(2))
    run.save(path := f"plain-{RANK}")
    texts = [text for _, text, _ in pickletools.genops(pathlib.Path(path).read_bytes())]
    assert [each for each in texts if isinstance(each, str) and "bpsr" in each] == [
        "bpsr_compression"
    ]
    plain.load(path)
    plain.step(np.zeros(LARGE, np.float32))
    momentum = run.trainer._updaters[0].states[0].asnumpy()
    same(plain.weights(), run.weights() + momentum / 2)


def check_a_plain_optimizers_states_leave_it_distributed():
    plain, run = Updated(None, dumps_optimizer=True), Updated("none")
    plain.save(f"undistributed-{RANK}")
    run.load(f"undistributed-{RANK}")
    agree([runs.trained(run, range(1))], [-0.125 * runs.random(0).mean(0)])


def check_rank_0_alone_saves_and_loads():
    def broadcast(run):
        bps.broadcast_parameters({"w": run.param.data() if hasattr(run, "param") else run.own})

    runs.rank_0_alone_saves_and_loads(Trained, broadcast)
    runs.rank_0_alone_saves_and_loads(Updated, broadcast)


class Marker:
    built = 0

    def __reduce__(self):
        return _build_marker, ()


def _build_marker():
    Marker.built += 1
    return Marker()


def check_states_that_one_rank_loaded_bring_no_other_objects():
    def offer(states):
        updater = Updated("none").updater
        if RANK == 0:
            updater.set_states(pickle.dumps(states))
        return updaters.loaded_elsewhere(updater)

    schedule = mx.lr_scheduler.FactorScheduler(3)
    arrays = {0: (mx.nd.ones(2), mx.nd.ones((2, 2)).tostype("row_sparse"))}
    assert (offer((arrays, mx.optimizer.Adam(lr_scheduler=schedule))) is None) == (RANK == 0)
    if RANK == 0:
        offer({0: Marker()})
        return
    with raises(bpsr.Error, "_build_marker.*load the states on every rank"):
        offer(None)
    assert Marker.built == 0


def check_the_state_follows_the_loss_scale_and_the_batch_size():
    for options in ({}, {"unscales": True}, {"splits": True}):
        runs.follows_the_loss_scale(Trained, is_scaled=True, **options)
    run = Trained("topk:0.01")
    for step, batch_size in enumerate((64, 1, 16)):
        run.step(runs.random(step)[RANK], batch_size)
    same(run.weights(), runs.trained(Trained("topk:0.01"), range(3)))


def check_clipping_and_loss_scaling_match_one_process():
    runs.matches_one_process(Trained, is_scaled=True, clip_gradient=0.5)


def check_the_state_dies_with_its_owner():
    runs.dies_with_its_owner(Trained)
    runs.dies_with_its_owner(Updated)
