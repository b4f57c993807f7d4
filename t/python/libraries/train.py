"""Trains one small model with each of Accelerate, Trainer and Lightning, and saves what came of it.

Usage: torchrun ... train.py FOLDER [BACKEND]

Without BACKEND this is an ordinary script: it imports nothing of bpsr, and the libraries choose.
"""

import functools
import importlib
import pathlib
import sys

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DDPStrategy
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS, BATCH, RANKS, FEATURES = 8, 4, 2, 64


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(FEATURES, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 2)
        )

    def forward(self, inputs, labels):
        logits = self.layers(inputs)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self(**batch)["loss"], sync_dist=True, batch_size=BATCH)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def samples():
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(STEPS * BATCH * RANKS, FEATURES, generator=generator)
    return [{"inputs": row, "labels": int(row.sum() > 0)} for row in inputs]


def loader():
    return torch.utils.data.DataLoader(samples(), batch_size=BATCH)


def join_first(backend):
    """Accelerate, and so Trainer, refuse a backend's name on CPU, but use a group that exists."""
    if backend is not None:
        dist.init_process_group(backend)


def with_accelerate(model, backend, _folder):
    join_first(backend)
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(model, model.configure_optimizers(), loader())
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    with torch.no_grad():
        losses = [accelerator.gather(model(**batch)["loss"]) for batch in batches]
    return torch.cat(losses).mean().item()


def with_trainer(model, backend, folder):
    join_first(backend)
    arguments = transformers.TrainingArguments(
        output_dir=folder / "trainer",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=1e-3,
        save_steps=STEPS,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples())
    trainer.train()
    return trainer.evaluate(samples())["eval_loss"]


def with_lightning(model, backend, folder):
    trainer = lightning.Trainer(
        default_root_dir=folder / "lightning",
        accelerator="cpu",
        devices=RANKS,
        strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader(), loader())
    return trainer.callback_metrics["loss"].item()


def bpsr_job():
    current = sys.modules.get("bpsr._current")
    return current and current.peek()


def note_share(model, shares, *_):
    """Of the large gradient's elements, those that aren't zero."""
    shares.append(model.layers[0].weight.grad.ne(0).float().mean().item())


def main(folder, backend=None):
    folder = pathlib.Path(folder)
    if backend == "bpsr":
        importlib.import_module("bpsr.torch")
    results = {}
    for name, train in [
        ("accelerate", with_accelerate),
        ("trainer", with_trainer),
        ("lightning", with_lightning),
    ]:
        model, shares = Model(), []
        watching = register_optimizer_step_post_hook(functools.partial(note_share, model, shares))
        first_loss = model(**torch.utils.data.default_collate(samples()))["loss"].item()
        last_loss = train(model, backend, folder)
        watching.remove()
        job, rank = bpsr_job(), dist.get_rank()
        results[name] = {
            "weights": model.state_dict(),
            "non_zero_shares": shares,
            "first_loss": first_loss,
            "last_loss": last_loss,
            "gradient_bytes": STEPS * sum(parameter.nbytes for parameter in model.parameters()),
            "moved_bytes": job.info().operation_bytes if job else 0,
        }
        dist.barrier()
        # So that each library makes its own group, whose job counts from 0. Gloo keeps its first,
        # since a second could read the first's addresses from torchrun's store.
        if job:
            dist.destroy_process_group()
            assert bpsr_job() is None
    torch.save(results, folder / f"rank-{rank}.pt")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
