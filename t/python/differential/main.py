"""Usage: main.py FIRST[-LAST]  Runs those seeds' programs on Gloo and then on bpsr, and compares.

It stops at the first that differs, fails or hangs, and prints it.
"""

import faulthandler
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
import warnings

import bpsr.torch
import programs
import torch
import torch.distributed as dist
import torch.distributed.tensor  # Dynamo would, in each rank.
import torch.multiprocessing
from programs import SIZE
from runtime import PATIENCE, OnBpsr, OnGloo
from torch.multiprocessing.spawn import ProcessException

BATCH = 100
"""So many consecutive seeds share their processes, and their number of machines."""


def machines_of(seed):
    return (1, 2, SIZE)[seed // BATCH % 3]


def compare(seen, expected):
    for (name, ours), (_, theirs) in zip(seen, expected, strict=True):
        if not torch.is_tensor(theirs):
            assert ours == theirs, f"{name} is {ours}, and on Gloo {theirs}"
        elif ours.dtype != theirs.dtype or not torch.equal(ours, theirs):
            raise AssertionError(f"{name} is\n{ours}\nand on Gloo\n{theirs}")


def run_rank(rank, code, folder, running):
    seeds = list(code)
    torch.set_num_threads(1)
    machines = machines_of(seeds[0])
    machine, local_rank = divmod(rank, SIZE // machines)
    os.environ.update(
        DMLC_NUM_WORKER=str(machines),
        DMLC_WORKER_ID=str(machine),
        BYTEPS_LOCAL_SIZE=str(SIZE // machines),
        BYTEPS_LOCAL_RANK=str(local_rank),
    )
    stores = (f"file://{folder}/store-{number}" for number in itertools.count())

    def each_seed(backend):
        for seed in seeds:
            running[rank] = seed
            faulthandler.dump_traceback_later(2 * PATIENCE.total_seconds(), exit=True)
            if not dist.is_initialized():
                dist.init_process_group(backend, next(stores), PATIENCE, SIZE, rank)
                assert backend == "gloo" or bpsr.info().machines == machines
            yield seed
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()

    expected = {seed: OnGloo(seed)(code[seed]) for seed in each_seed("gloo")}
    for seed in each_seed("bpsr"):
        compare(OnBpsr(seed)(code[seed]), expected.pop(seed))


def run_batch(seeds):
    code = {seed: compile(programs.write(seed), "<program>", "exec") for seed in seeds}
    running = multiprocessing.RawArray("q", SIZE)
    with tempfile.TemporaryDirectory() as folder:
        try:
            arguments = (code, folder, running)
            torch.multiprocessing.start_processes(run_rank, arguments, SIZE, start_method="fork")
        except ProcessException as error:
            seed = running[error.error_index]
            for number, line in enumerate(programs.write(seed).splitlines(), 1):
                print(f"{number:4} {line}")
            sys.exit(
                f"{error}\nSeed {seed} failed, on {machines_of(seed)} machines; the ranks were at "
                f"{list(running)}. Repeat it with TEST_SEEDS={seed}"
            )


def main(text):
    first, _, last = text.partition("-")
    seeds = range(int(first), int(last or first) + 1)
    # The programs use the names that every version of torch has.
    warnings.simplefilter("ignore", FutureWarning)
    # The first compilation imports much, which all the ranks then share.
    torch.compile(torch.neg, backend="aot_eager")(torch.ones(1))
    gc.freeze()
    for _, batch in itertools.groupby(seeds, lambda seed: seed // BATCH):
        run_batch(list(batch))
    print(f"{len(seeds)} programs gave Gloo's results")


main(*sys.argv[1:])
