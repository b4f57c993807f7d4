"""A rank of the torch scenarios: times all_reduce on bpsr, on Gloo and on a backend that does
nothing, in turn."""

import argparse
import json
import sys
import time
from typing import Any

import bpsr.torch  # noqa: F401
import torch
import torch.distributed as dist

from lab.scenario import GLOO, IDLE_BACKEND

_Base: Any = getattr(dist, "BackendBase", dist.ProcessGroup)


class Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class Idle(_Base):  # type: ignore[misc]
    def allreduce(self, tensors: object, opts: object = None) -> Done:
        return Done()

    def getBackendName(self) -> str:
        return "idle"


def time_series(group: Any, tensors: torch.Tensor) -> float:
    """The slowest rank's mean."""
    tensors.fill_(dist.get_rank() + 1)
    each = tensors.unbind()
    dist.barrier()
    start = time.perf_counter()
    for tensor in each:
        dist.all_reduce(tensor, group=group)
    seconds = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item() / len(each)


def main() -> None:
    parser = argparse.ArgumentParser(description="A rank of tools/benchmark.")
    for flag in ("--iterations", "--warm-up", "--elements", "--calls"):
        parser.add_argument(flag, type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.Backend.register_backend("idle", lambda _, *place: Idle(*place[:2]), devices=["cpu"])
    dist.init_process_group("bpsr")
    groups = {"bpsr": None, GLOO: dist.new_group(backend="gloo")}
    groups[IDLE_BACKEND] = dist.new_group(backend="idle")
    tensors, size = torch.empty(arguments.calls, arguments.elements), dist.get_world_size()
    seconds: dict[str, list[float]] = {name: [] for name in groups}
    for _ in range(arguments.warm_up + arguments.iterations):
        for name, group in groups.items():
            seconds[name].append(time_series(group, tensors))
            if name != IDLE_BACKEND and not (tensors == size * (size + 1) / 2).all():
                sys.exit(f"a result of {name} has wrong elements")
    timed = {name: each[arguments.warm_up :] for name, each in seconds.items()}
    print(json.dumps({"torch": torch.__version__, "seconds": timed}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
