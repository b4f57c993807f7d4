"""Trains a small classifier in the style of BytePS and Horovod.

bpsr-run -n 4 python examples/torch_byteps.py
"""

import byteps.torch as bps
import torch

bps.init()

# The same made-up data set everywhere, of which each rank takes an equal part.
torch.manual_seed(0)
inputs = torch.randn(1024 * bps.size(), 20)
labels = (inputs @ torch.randn(20, 4)).argmax(dim=1)
inputs, labels = inputs[bps.rank() :: bps.size()], labels[bps.rank() :: bps.size()]

model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
optimizer = bps.DistributedOptimizer(sgd, named_parameters=model.named_parameters())
bps.broadcast_parameters(model.state_dict(), root_rank=0)
bps.broadcast_optimizer_state(optimizer, root_rank=0)

for epoch in range(5):
    losses = []
    for batch, answers in zip(torch.split(inputs, 64), torch.split(labels, 64), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch), answers)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.detach())
    mean_loss = bps.push_pull(torch.stack(losses).mean(), name="loss")
    if bps.rank() == 0:
        print(f"epoch {epoch}: loss {mean_loss:.4f}")
