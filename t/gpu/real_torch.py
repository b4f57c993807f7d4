"""The kit's parts that use PyTorch, in two ranks: real_torch.py cuda|cpu PART

With "cpu" the steps run in host memory, which tests only this script. Lines that start with "= "
are for the kit's table. The part "describe" prints torch's version and the folder of its NCCL.
"""

import datetime
import os
import pathlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import bpsr.torch
import byteps.torch as bps
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

KIND, PART = sys.argv[1:]
ON_GPU = KIND == "cuda"
SIZE = 2
LARGE_BYTES = 256 << 20 if ON_GPU else 1 << 20
TARGET_OVER_GLOO = 1.5
PATIENCE = datetime.timedelta(seconds=60)


def note(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"= {text}", flush=True)


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def own_numbers(count: int, device: torch.device, rank: int | None = None) -> torch.Tensor:
    """Whole numbers, whose sums are exact."""
    rank = dist.get_rank() if rank is None else rank
    return ((torch.arange(count, device=device) * (7 + 2 * rank)) % 2003 - 1001).float()


def summed_numbers(count: int, device: torch.device) -> torch.Tensor:
    return own_numbers(count, device, 0) + own_numbers(count, device, 1)


# ---- Training ----


def new_model(device: torch.device) -> torch.nn.Sequential:
    """In float64, so that the order of a sum hardly shows."""
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(4)]
    return torch.nn.Sequential(*layers).to(device, torch.float64)


def train(
    model: torch.nn.Module,
    device: torch.device,
    ranks: Iterable[int],
    wrap: Callable[[torch.optim.SGD], Any] = lambda optimizer: optimizer,
) -> None:
    """On the batches of those ranks."""
    optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.1))
    generator = torch.Generator().manual_seed(1)
    for _ in range(5):
        batches = torch.randn(SIZE, 32, 256, generator=generator, dtype=torch.float64)
        optimizer.zero_grad()
        model(batches[list(ranks)].to(device)).square().sum(-1).mean().backward()
        optimizer.step()


def check_trained(weights: Iterable[torch.Tensor], device: torch.device) -> None:
    """Against one process that has all the batches."""
    alone = new_model(device)
    train(alone, device, range(SIZE))
    torch.testing.assert_close(list(weights), list(alone.parameters()))


def part_ddp(device: torch.device) -> None:
    model = new_model(device)
    train(DistributedDataParallel(model, bucket_cap_mb=1), device, [dist.get_rank()])
    check_trained(model.parameters(), device)

    bps.init()
    model = new_model(device)
    named = list(model.named_parameters())
    bps.broadcast_parameters(named, 0)
    train(model, device, [bps.rank()], lambda plain: bps.DistributedOptimizer(plain, named))
    check_trained(model.parameters(), device)
    bps.shutdown()


def part_fsdp2(device: torch.device) -> None:
    model, mesh = new_model(device), init_device_mesh(device.type, (SIZE,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    train(model, device, [dist.get_rank()])
    shards: list[Any] = list(model.parameters())
    check_trained([each.full_tensor() for each in shards], device)


def part_torch_nccl(device: torch.device) -> None:
    part_fsdp2(device)
    part_ddp(device)


def compressed_means(method: str, count: int, device: torch.device) -> torch.Tensor:
    """Of three steps, with a model whose gradient is its input."""
    layer = torch.nn.Linear(count, 1, bias=False, device=device)
    model = DistributedDataParallel(layer)
    model.register_comm_hook(method, bpsr.torch.compression_hook)
    means = []
    for _ in range(3):
        model.zero_grad()
        model(own_numbers(count, device)).sum().backward()
        assert layer.weight.grad is not None
        means.append(layer.weight.grad[0].to("cpu", copy=True))
    return torch.stack(means)


def part_compression_hook(device: torch.device) -> None:
    host, count = torch.device("cpu"), 1 << (21 if ON_GPU else 17)
    exact = summed_numbers(count, host) / SIZE
    for method in ("bf16", "onebit", "topk:0.01"):
        means = compressed_means(method, count, device)
        assert torch.equal(means, compressed_means(method, count, host)), f"{method} differs"
        assert not torch.equal(means[0], exact), f"{method} compressed nothing"
        assert means[0] @ exact > 0, f"{method} points away from the mean"
        if method == "bf16":
            # Each input and the sum are rounded to 8 bits.
            torch.testing.assert_close(means[0], exact, rtol=0, atol=1024 / 2**8)


# ---- Streams and memory ----


def part_streams(device: torch.device) -> None:
    """Inputs come late on a side stream, and are dropped while their memory is wanted again."""
    module = torch.get_device_module(device)
    works: list[tuple[Any, torch.Tensor]] = []
    with module.stream(module.Stream()):
        for step in range(20):
            if ON_GPU:
                torch.cuda._sleep(5_000_000)  # type: ignore[no-untyped-call]
            block = torch.full((1 << 18,), float(step + dist.get_rank()), device=device)
            whole = torch.empty(1 << 19, 2, device=device)[:, 0]
            works.append((dist.all_gather_into_tensor(whole, block, async_op=True), whole))
            del block
            torch.full((1 << 18,), -1.0, device=device)
    seen = works[-1][0].get_future().then(lambda _: module.current_device())
    for step, (work, whole) in enumerate(works):
        work.wait() if step % 2 else work.get_future().wait()
        expected = torch.tensor([step, step + 1.0]).repeat_interleave(1 << 18)
        assert torch.equal(whole.cpu(), expected), f"step {step} is wrong"
    assert seen.wait() == module.current_device(), "a callback ran with another device"


def part_expandable_segments(device: torch.device) -> None:
    """Tensors lie across many mappings, which come and go."""
    for count in (LARGE_BYTES // 16, LARGE_BYTES // 8 + 1, LARGE_BYTES // 16 + 3):
        tensor, whole = own_numbers(count, device), torch.empty(SIZE * count, device=device)
        dist.all_gather_into_tensor(whole, tensor)
        dist.all_reduce(tensor)
        assert torch.equal(tensor, summed_numbers(count, device))
        assert torch.equal(whole, torch.cat([own_numbers(count, device, n) for n in range(SIZE)]))
        if ON_GPU:
            segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
            assert segments and all(each["is_expandable"] for each in segments)
            del tensor, whole
            torch.cuda.empty_cache()


def part_torch_trainer_nccl(device: torch.device) -> None:
    """With default settings, the ranks start bpsr's sum and torch's own in opposite orders."""
    count = LARGE_BYTES // 64
    dist.all_reduce(own_numbers(count, device))
    own: Any = dist.new_group(backend="nccl" if ON_GPU else "gloo", timeout=PATIENCE)
    for step in range(10):
        groups = [None, own] if (step + dist.get_rank()) % 2 else [own, None]
        tensors = [own_numbers(count, device) for _ in groups]
        pairs = zip(tensors, groups, strict=True)
        works: list[Any] = [dist.all_reduce(each, group=g, async_op=True) for each, g in pairs]
        for work in works:
            work.wait()
        assert all(torch.equal(each, summed_numbers(count, device)) for each in tensors)


# ---- Speed ----


def seconds_of(step: Callable[[], object]) -> float:
    """The median, with both ranks at it. They get the same figure."""
    seconds = []
    for _ in range(6):
        synchronize()
        dist.barrier()
        start = time.perf_counter()
        step()
        synchronize()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    median = torch.tensor(statistics.median(seconds[1:]))
    dist.all_reduce(median, dist.ReduceOp.MAX)
    return median.item()


def part_overlap(device: torch.device) -> None:
    """How much of a sum hides behind products of matrices that take about as long."""
    count, side = LARGE_BYTES // 4, 2048 if ON_GPU else 128
    tensor, matrix = own_numbers(count, device), torch.randn(side, side, device=device)

    def compute(products: int) -> None:
        for _ in range(products):
            torch.mm(matrix, matrix)

    def both() -> None:
        work: Any = dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=True)
        compute(products)
        work.wait()

    moving = seconds_of(lambda: dist.all_reduce(tensor, dist.ReduceOp.AVG))
    products = max(1, round(10 * moving / seconds_of(lambda: compute(10))))
    computing = seconds_of(lambda: compute(products))
    tensor = own_numbers(count, device)
    together = seconds_of(both)
    assert torch.equal(tensor, summed_numbers(count, device) / SIZE)
    hidden = (moving + computing - together) / min(moving, computing)
    times = f"sum {1e3 * moving:.1f}, compute {1e3 * computing:.1f}, both {1e3 * together:.1f} ms"
    note(f"{hidden:.0%} hidden: {times}")


def part_gloo_rate(device: torch.device) -> None:
    tensor = torch.zeros(LARGE_BYTES // 4, device=device)

    def rate_of(group: Any) -> float:
        return LARGE_BYTES / seconds_of(lambda: dist.all_reduce(tensor, group=group)) / 1e9

    ours, gloo = rate_of(None), rate_of(dist.new_group(backend="gloo", timeout=PATIENCE))
    note(f"{ours / gloo:.2f} times Gloo, target {TARGET_OVER_GLOO}: {ours:.2f} GB/s, {gloo:.2f}")
    tensor.copy_(own_numbers(len(tensor), device))
    dist.all_reduce(tensor)
    assert torch.equal(tensor, summed_numbers(len(tensor), device))
    assert not ON_GPU or ours >= TARGET_OVER_GLOO * gloo, "the target is missed"


# Other parts go through the host.
VARIABLES = {
    "torch-nccl": {"BPSR_NCCL": "1"},
    "torch-trainer-nccl": {},
    "expandable-segments": {
        "BPSR_NCCL": "0",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    },
}


def run_rank(rank: int, store: str) -> None:
    device = torch.device("cpu")
    if ON_GPU:
        if torch.cuda.device_count() < SIZE:
            os.environ["NCCL_HOSTID"] = f"bpsr-rank-{rank}"
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)
    dist.init_process_group("bpsr", f"file://{store}", PATIENCE, SIZE, rank)
    globals()[f"part_{PART.replace('-', '_')}"](device)
    dist.barrier()
    dist.destroy_process_group()


def describe() -> None:
    assert torch.__version__ >= "2.11", f"torch is {torch.__version__}"
    assert not ON_GPU or torch.cuda.is_available(), f"torch {torch.__version__} sees no GPU"
    mapped = pathlib.Path("/proc/self/maps").read_text().split()
    folders = (os.path.dirname(word) for word in mapped if "/libnccl.so" in word)
    print(torch.__version__, next(folders, ""))


if __name__ == "__main__" and PART == "describe":
    describe()
elif __name__ == "__main__":
    os.environ.pop("BPSR_NCCL", None)
    os.environ |= VARIABLES.get(PART, {"BPSR_NCCL": "0"})
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(  # type: ignore[attr-defined, no-untyped-call]
            run_rank, (f"{folder}/store",), SIZE, start_method="spawn" if ON_GPU else "fork"
        )
