"""Trains a small classifier while workers come and go. Kill any worker, or start another.

bpsr-sched --listen 127.0.0.1 --workers 2 --min-size 1 &
export DMLC_PS_ROOT_URI=127.0.0.1 BPSR_MIN_SIZE=1 OMP_NUM_THREADS=1
python examples/torch_elastic.py & python examples/torch_elastic.py
"""

import argparse

import byteps.torch as bps
import torch
from bpsr.torch import elastic

BATCH = 32

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=100)
epochs = parser.parse_args().epochs

bps.init()

torch.manual_seed(0)
inputs = torch.randn(4096, 20)
data = torch.utils.data.TensorDataset(inputs, (inputs @ torch.randn(20, 4)).argmax(dim=1))
sampler = elastic.ElasticSampler(data)
loader = torch.utils.data.DataLoader(data, BATCH, sampler=sampler)

model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
optimizer = bps.DistributedOptimizer(sgd, named_parameters=model.named_parameters())


@elastic.run
def train(state: elastic.TorchState) -> None:
    while state.epoch < epochs:
        sampler.set_epoch(state.epoch)
        for index, (batch, answers) in enumerate(loader):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch), answers)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            sampler.record_batch(index, BATCH)
            state.loss = loss.item()
            if index % 10 == 9:
                state.commit()
        if bps.rank() == 0:
            print(f"epoch {state.epoch}: {bps.size()} ranks, loss {state.loss:.4f}")
        state.epoch += 1


train(elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, loss=0.0))
