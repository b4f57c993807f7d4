"""Usage: main.py FOLDER MODULE.CHECK...  Writes each check's failure, or null, to RANK.json."""

import importlib
import json
import pathlib
import sys
import traceback
import warnings

import byteps.torch as bps
import torch

torch.set_num_threads(1)
bps.init()
path = pathlib.Path(sys.argv[1]) / f"{bps.rank()}.json"
report: dict[str, str | None] = {}
warnings.filterwarnings("error", message=".*lr_scheduler.step.*")
for check in sys.argv[2:]:
    module, name = check.split(".")
    try:
        getattr(importlib.import_module(module), f"check_{name}")()
        report[check] = None
    except (Exception, SystemExit):
        report[check] = traceback.format_exc()
    path.write_text(json.dumps(report))
    if bps.is_initialized():
        # Starts all counts again, so that one failure doesn't spoil the later checks.
        bps.join()
if "lifetime" in sys.modules:
    sys.modules["lifetime"].exit_with_a_step_in_flight()
