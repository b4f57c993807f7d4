"""Usage: main.py MODULE.CHECK...  Writes each check's failure, or null, to rank-RANK.json."""

import importlib
import json
import pathlib
import sys
import time
import traceback

import bpsr
from bpsr._frameworks import basics

basics.init()
path = pathlib.Path(f"rank-{basics.rank()}.json")
report = {}
for check in sys.argv[1:]:
    module, name = check.split(".")
    start = time.process_time()
    try:
        getattr(importlib.import_module(module), f"check_{name}")()
        report[check] = None
    except Exception:
        report[check] = traceback.format_exc()
    print(f"{check}: {time.process_time() - start:.1f} s", flush=True)
    path.write_text(json.dumps(report))
    # Starts all counts again, so that one failure doesn't spoil the later checks.
    bpsr.join()
