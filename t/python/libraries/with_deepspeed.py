"""Usage: python -m libraries.with_deepspeed EXAMPLE FOLDER...

Runs the example in each folder, whose name is the ZeRO stage. DeepSpeed is imported only once.
"""

import pathlib
import sys

from warm import python_with, torchrun

if __name__ == "__main__":
    with python_with("torch.distributed.launcher", __spec__.name) as python:
        for folder in map(pathlib.Path, sys.argv[2:]):
            command = [sys.argv[1], f"--stage={folder.name}"]
            printed = torchrun(python, folder, *command, BPSR_COUNTERS_DIR=str(folder))
            (folder / "printed").write_text(printed)
else:
    import deepspeed

    # Otherwise it spends a minute on compiling an extension that only inference uses.
    deepspeed.ops.__compatible_ops__ = {}
