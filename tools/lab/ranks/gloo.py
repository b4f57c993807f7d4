"""The ranks that time Gloo as bpsr-bench times bpsr, and check every element.

lab/peers/mpi_rank.c has the same values and document.
"""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from lab.forks import fork_ranks

PERIOD = 2039  # Elements. A prime, so that it divides no segment size.
RANK_STEP = 4096  # Keeps the sum of up to 64 ranks exact.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="The Gloo ranks of tools/benchmark.")
    add = parser.add_argument
    add("namespaces", nargs="+", help="each rank's host")
    add("--meet", required=True, metavar="ADDRESS:PORT", help="on rank 0's host")
    add("--op", required=True)
    add("--counts", type=Path, required=True, help="a file with each tensor's elements")
    add("--iterations", type=int, required=True)
    add("--warm-up", type=int, required=True)
    add("--series", action="store_true", help="wait for each tensor, and report the mean")
    add("--packed", action="store_true", help="copy the tensors into one buffer, and back")
    add("--pieces", type=int, default=1, help="cut a lone buffer, for Gloo's threads to share")
    return parser.parse_args()


def pattern(first: int, ranks: range) -> torch.Tensor:
    """One period of the sum of the ranks' inputs, from where index plus stamp is first."""
    period = (torch.arange(PERIOD) + first) % PERIOD
    return (period * len(ranks) + sum(ranks) * RANK_STEP).float()


def periods(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole periods as rows, and the rest."""
    whole = len(values) // PERIOD
    return values[: whole * PERIOD].view(whole, PERIOD), values[whole * PERIOD :]


def holds(values: torch.Tensor, period: torch.Tensor) -> bool:
    rows, rest = periods(values)
    return torch.equal(rows, period.expand_as(rows)) and torch.equal(rest, period[: len(rest)])


class Trial:
    """One rank's buffers. Sums and broadcasts are in place, and use the output only to pack."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        counts = [int(word) for word in arguments.counts.read_text().split()]
        self._arguments = arguments
        self._rank, self._ranks = dist.get_rank(), range(dist.get_world_size())
        self._input, self._output = torch.zeros(sum(counts)), torch.full((sum(counts),), -1.0)
        self._block = sum(counts) // len(self._ranks)
        self._tensors = torch.split(self._input, counts)
        if arguments.packed:
            self._tensors = self._output.chunk(arguments.pieces)
        elif len(counts) == 1:
            self._tensors = self._input.chunk(arguments.pieces)

    def iterate(self, stamp: int) -> float:
        """Returns the slowest rank's seconds."""
        period = pattern(stamp, range(self._rank, self._rank + 1))
        rows, rest = periods(self._input)
        rows.copy_(period)
        rest.copy_(period[: len(rest)])
        dist.barrier()
        start = time.perf_counter()
        self._exchange()
        seconds = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        if not self._is_right(stamp):
            sys.exit(f"rank {self._rank}: a result has wrong elements")
        return seconds.item() / (len(self._tensors) if self._arguments.series else 1)

    def _exchange(self) -> None:
        operation = self._arguments.op
        if operation == "push-pull":
            self._sum()
        elif operation == "broadcast":
            for work in [dist.broadcast(each, 0, async_op=True) for each in self._tensors]:
                assert work is not None
                work.wait()
        elif operation == "all-gather":
            dist.all_gather_single(self._output, self._input[: self._block])
        elif operation == "reduce-scatter":
            dist.reduce_scatter_single(self._output[: self._block], self._input)
        else:
            dist.all_to_all_single(self._output, self._input)

    def _sum(self) -> None:
        if self._arguments.series:
            for tensor in self._tensors:
                dist.all_reduce(tensor)
            return
        if self._arguments.packed:
            self._output.copy_(self._input)
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in self._tensors]:
            work.wait()
        if self._arguments.packed:
            self._input.copy_(self._output)

    def _is_right(self, stamp: int) -> bool:
        operation, own = self._arguments.op, stamp + self._rank * self._block
        if operation == "push-pull":
            return holds(self._input, pattern(stamp, self._ranks))
        if operation == "broadcast":
            return holds(self._input, pattern(stamp, range(1)))
        if operation == "reduce-scatter":
            return holds(self._output[: self._block], pattern(own, self._ranks))
        first = stamp if operation == "all-gather" else own
        blocks = self._output.view(len(self._ranks), self._block)
        return all(holds(blocks[r], pattern(first, range(r, r + 1))) for r in self._ranks)


def run_rank(arguments: argparse.Namespace, rank: int) -> None:
    size = len(arguments.namespaces)
    dist.init_process_group("gloo", f"tcp://{arguments.meet}", rank=rank, world_size=size)
    trial = Trial(arguments)
    seconds = [trial.iterate(stamp) for stamp in range(arguments.warm_up + arguments.iterations)]
    dist.barrier()
    if rank == 0:
        print(json.dumps({"version": torch.__version__, "seconds": seconds[arguments.warm_up :]}))
    dist.destroy_process_group()


def main() -> None:
    arguments = parse_arguments()
    fork_ranks(arguments.namespaces, partial(run_rank, arguments))


if __name__ == "__main__":
    main()
