"""The method in one process, from its papers, and a small model to try it on."""

import copy
import math

import torch
from torch import nn


def model_of(seed, dtype=torch.float32):
    """Its matrices, and so the fragments, go from largest to smallest."""
    torch.manual_seed(seed)
    layers = [nn.Linear(12, 10, bias=False), nn.Tanh(), nn.Linear(10, 6, bias=False)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(6, 3, bias=False)).to(dtype)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def batch_of(rank, step):
    return torch.randn(8, 12, generator=torch.Generator().manual_seed(1000 * rank + step))


def loss_of(model, batch):
    batch = batch.to(next(model.parameters()).dtype)
    return (model(batch) - batch[:, :3].sin()).square().mean()


def learn(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def flat(tensors):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors)
    return torch.cat([each.detach().double().flatten() for each in whole])


class Method:
    """Each parameter is a fragment, or else all are one. Parameters have an outer SGD each."""

    def __init__(self, model, replicas, every, *, rate, delay=0, alpha=0, is_cut=False):
        self.replicas = [copy.deepcopy(model) for _ in range(replicas)]
        self.optimizers = [adamw(each) for each in self.replicas]
        self.weights = [each.detach().clone() for each in model.parameters()]
        self._outer = [torch.optim.SGD([w], rate, 0.9, nesterov=True) for w in self.weights]
        count = len(self.weights)
        self._offsets = [math.ceil(every * (n + 1) / count) if is_cut else 0 for n in range(count)]
        self._every, self._delay, self._alpha = every, delay, alpha
        self._steps, self._sent, self._sent_at = 0, {}, [0] * count

    def _locals(self, number):
        return [list(each.parameters())[number].data for each in self.replicas]

    def _send(self, number):
        self._sent[number] = sum(self.weights[number] - each for each in self._locals(number))
        self._sent_at[number] = self._steps

    def _receive(self, number, alpha):
        self.weights[number].grad = self._sent.pop(number) / len(self.replicas)
        self._outer[number].step()
        for local in self._locals(number):
            local.copy_(alpha * local + (1 - alpha) * self.weights[number])

    def end_step(self):
        self._steps += 1
        for number, offset in enumerate(self._offsets):
            if (self._steps - offset) % self._every == 0:
                self._send(number)
            if number in self._sent and self._steps == self._sent_at[number] + self._delay:
                self._receive(number, self._alpha)

    def train(self, steps, batch=batch_of, step_of=learn):
        for step in range(steps):
            for rank, replica in enumerate(self.replicas):
                step_of(replica, self.optimizers[rank], batch(rank, step))
            self.end_step()
        return self.finish()

    def finish(self):
        for number in range(len(self.weights)):
            if number in self._sent:
                self._receive(number, self._alpha)
            if self._sent_at[number] < self._steps:
                self._send(number)
                self._receive(number, 0)
        return flat(self.weights)
