"""A rank of the scenario two-jobs: sums a tensor, and then computes for a while."""

import argparse
import json
import time

import bpsr
import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description="A rank of tools/benchmark.")
    parser.add_argument("--size", type=int, required=True)
    for name in ("--start", "--end", "--compute"):
        parser.add_argument(name, type=float, required=True)
    arguments = parser.parse_args()
    bpsr.init()
    gradient = np.ones(arguments.size // 4, np.float32)
    total = np.empty_like(gradient)
    time.sleep(max(0, arguments.start - time.time()))
    ends: list[float] = []
    # The last element carries the vote to end, so that all ranks make as many calls.
    while not ends or total[-1] == 0:
        gradient[-1] = time.time() > arguments.end
        bpsr.push_pull(gradient, average=False, out=total)
        if not (total[:-1] == bpsr.size()).all():
            raise SystemExit("a sum is wrong")
        time.sleep(arguments.compute)
        ends.append(time.time())
    print(json.dumps({"ends": ends}))
    bpsr.shutdown()


if __name__ == "__main__":
    main()
