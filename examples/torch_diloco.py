"""Trains a small transformer on a text's bytes with Streaming DiLoCo. Each rank is a replica.

The text here is the King James Bible, which is in the public domain, from Debian's bible-kjv:

bible -l80 gen1:1-rev22:21 > kjv.txt
bpsr-run -n 4 python examples/torch_diloco.py kjv.txt

docs/diloco.md runs it on two sites.
"""

import argparse
import pathlib

import bpsr
import bpsr.torch
import torch
from torch import nn
from torch.nn import functional

SYMBOLS, CONTEXT, WIDTH, HEADS, LAYERS = 128, 32, 64, 2, 2
BATCH, RATE, WARM_UP, STEPS = 8, 2e-3, 50, 25_000


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.before_attention(x)).unflatten(2, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(self.up(self.before_mlp(x)).relu()))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Parameter(0.05 * torch.randn(SYMBOLS, WIDTH))
        self.places = nn.Parameter(0.05 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, passages: torch.Tensor) -> torch.Tensor:
        """The loss in predicting each byte from those before it."""
        x = self.blocks(functional.embedding(passages[:, :-1], self.symbols) + self.places)
        scores = functional.linear(x, self.symbols)
        return functional.cross_entropy(scores.flatten(0, 1), passages[:, 1:].flatten())


class Text:
    """Passages of a file, of which up to 512, spread evenly, are kept for validation."""

    def __init__(self, path: pathlib.Path) -> None:
        data = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        passages = (data % SYMBOLS).unfold(0, CONTEXT + 1, CONTEXT + 1)
        is_kept = torch.arange(len(passages)) % max(10, len(passages) // 511) == 0
        self._validation, self._training = passages[is_kept][:512].long(), passages[~is_kept]

    def draw(self, generator: torch.Generator) -> torch.Tensor:
        chosen = torch.randint(len(self._training), (BATCH,), generator=generator)
        return self._training[chosen].long()

    def validate(self, model: nn.Module) -> float:
        with torch.no_grad():
            return float(model(self._validation))


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.99), fused=True)


def learn(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor, step: int, steps: int
) -> None:
    optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / WARM_UP, 1 - step / steps)
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=pathlib.Path)
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    text, model = Text(arguments.text), Transformer()
    optimizer = adamw(model)

    bpsr.init()
    diloco = bpsr.torch.DiLoCo(model, optimizer, every=50)
    generator = torch.Generator()
    generator.seed()
    # A newcomer to an elastic job starts at the others' step.
    for step in range(diloco.steps, arguments.steps):
        learn(model, optimizer, text.draw(generator), step, arguments.steps)
        if step % 1000 == 0 and bpsr.rank() == 0:
            print(f"step {step}: validation loss {text.validate(model):.4f}", flush=True)
    diloco.finish()
    print(f"rank {bpsr.rank()} of {bpsr.size()}: final loss {text.validate(model):.6f}")
    bpsr.shutdown()


if __name__ == "__main__":
    main()
