"""Keeps an optimizer distributed from a saved model to the loaded one.

The recipe is an asset of the optimizer's. In its configuration, Keras without bpsr would refuse it.
"""

import json
import pathlib
from typing import Any

from .._compression import Choice
from .._native import Rule
from .._tensorflow.compression import Compression
from .._tensorflow.gradients import Recipe

_FILE = "bpsr-compression.json"
_CASTS = {"none": Compression.none, "fp16": Compression.fp16, "bf16": Compression.bf16}


def write_recipe(recipe: Recipe, folder: str) -> None:
    """A cast of the program's own can't be saved, so that is loaded as none."""
    saved = {
        "rule": recipe.rule.name,
        "cast": next((name for name, cast in _CASTS.items() if cast is recipe.compression), "none"),
        "sparse_as_dense": bool(recipe.sparse_as_dense),
        "text": recipe.choice.text,
        "move_momentum": recipe.choice.takes_momentum,
    }
    pathlib.Path(folder, _FILE).write_text(json.dumps(saved))


def read_recipe(folder: str | None) -> Recipe | None:
    """Release 0.1 wrote only the last two keys."""
    if folder is None or not (path := pathlib.Path(folder, _FILE)).is_file():
        return None
    saved = json.loads(path.read_text())
    return Recipe(
        Rule[saved.get("rule", "AVG")],
        _CASTS[saved.get("cast", "none")],
        saved.get("sparse_as_dense", False),
        Choice(saved["text"], bool(saved["move_momentum"])),
    )


def was_distributed(compile_config: Any) -> bool:
    """For release 0.1's files, most of which have no recipe. Keras saves one of its own optimizers
    under a public module, and a distributed one under the module that defines it."""
    optimizer = compile_config.get("optimizer")
    return isinstance(optimizer, dict) and str(optimizer.get("module")).startswith("keras.src.")
