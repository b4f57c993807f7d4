# mypy: allow-subclassing-any
"""What Keras's files hold of a distributed optimizer: its recipe, and the compressor's state.

The recipe is an asset, and the state an object inside the optimizer. Keras without bpsr ignores
both, whereas it would refuse more keys in the configuration, or more variables.
"""

import json
import pathlib
from typing import Any

from keras.src.saving.keras_saveable import KerasSaveable

from .._compression import Choice
from .._native import Rule
from .._tensorflow.compression import Compression
from .._tensorflow.gradients import Recipe
from .._tensorflow.states import CHILD, OwnedStates

_FILE = "bpsr-compression.json"
_CASTS = {"none": Compression.none, "fp16": Compression.fp16, "bf16": Compression.bf16}


class _SavedStates(OwnedStates, KerasSaveable):
    def _obj_type(self) -> str:
        """Keras takes only its own types, to know which attributes not to search."""
        return "Loss"

    def save_own_variables(self, store: Any) -> None:
        for key, saved in self.save().items():
            store[key] = saved

    def load_own_variables(self, store: Any) -> None:
        self.load({key: store[key] for key in store.keys()})  # noqa: SIM118


def states_of(optimizer: Any) -> OwnedStates:
    """Past the optimizer's own tracking, which would put them in every tf.train.Checkpoint."""
    states: OwnedStates = vars(optimizer).get(CHILD) or _SavedStates()
    vars(optimizer)[CHILD] = states
    return states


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
