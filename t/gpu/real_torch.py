"""t/gpu/run's checks of PyTorch on a real GPU, in two ranks. The status is 77 without one.

With the argument "cpu" it runs the same steps in host memory, which tests only this script.
With "nccl", bpsr uses NCCL within the machine, and nothing is timed.
"""

import datetime
import os
import statistics
import sys
import tempfile
import time

try:
    import bpsr.torch
    import byteps.torch as bps
    import torch
    import torch.distributed as dist
except ImportError as error:
    print(f"{sys.executable} lacks a package: {error}")
    sys.exit(77)

ON_GPU = sys.argv[1:] != ["cpu"]
WITH_NCCL = sys.argv[1:] == ["nccl"]
SPEED_BYTES = 256 << 20 if ON_GPU else 1 << 20
TARGET_OVER_GLOO = 1.5


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


def new_model(device):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 512) for _ in range(4)]
    return torch.nn.Sequential(*(part for each in layers for part in (each, torch.nn.Tanh()))).to(
        device
    )


def train(model, optimizer, device):
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(64, 512, device=device)).square().sum().backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def train_with_ddp(group, device):
    model = torch.nn.parallel.DistributedDataParallel(
        new_model(device), process_group=group, bucket_cap_mb=1
    )
    return train(model, torch.optim.SGD(model.parameters(), lr=0.01), device)


def train_with_byteps(device):
    model = new_model(device)
    bps.broadcast_parameters(model.state_dict(), 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return train(model, bps.DistributedOptimizer(optimizer, model.named_parameters()), device)


def check_streams_and_the_allocator(device):
    """Inputs come late on a side stream, and are dropped while their memory is wanted again."""
    side, works = torch.cuda.Stream(device), []
    with torch.cuda.stream(side):
        for step in range(20):
            torch.cuda._sleep(5_000_000)
            block = torch.full((1 << 18,), float(step + dist.get_rank()), device=device)
            whole = torch.empty(1 << 19, 2, device=device)[:, 0]
            works.append((dist.all_gather_into_tensor(whole, block, async_op=True), whole))
            del block
            torch.full((1 << 18,), -1.0, device=device)
    for step, (work, whole) in enumerate(works):
        work.wait() if step % 2 else work.get_future().wait()
        expected = torch.tensor([step, step + 1.0]).repeat_interleave(1 << 18)
        assert torch.equal(whole.cpu(), expected), f"step {step} is wrong"


def rate_of(group, device):
    tensor, seconds = torch.zeros(SPEED_BYTES // 4, device=device), []
    for _ in range(6):
        synchronize()
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        synchronize()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    return SPEED_BYTES / statistics.median(seconds[1:]) / 1e9


def run_rank(rank, store):
    # Two hosts to NCCL, which then has only its sockets; bpsr gets no help from it either.
    os.environ |= {"NCCL_HOSTID": f"bpsr-rank-{rank}", "NCCL_NET": "Socket", "BPSR_NCCL": "0"}
    if WITH_NCCL:
        os.environ["BPSR_NCCL"] = "1"
    device = torch.device("cuda", rank % torch.cuda.device_count()) if ON_GPU else "cpu"
    if ON_GPU:
        torch.cuda.set_device(device)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("bpsr", f"file://{store}", patience, 2, rank)
    gloo = dist.new_group(backend="gloo", timeout=patience)
    bps.init()

    expected = train_with_ddp(gloo, device)
    torch.testing.assert_close(train_with_ddp(None, device), expected)
    torch.testing.assert_close(train_with_byteps(device), expected)
    if ON_GPU:
        check_streams_and_the_allocator(device)

    if WITH_NCCL:
        bps.shutdown()
        dist.destroy_process_group()
        return

    ours, theirs = rate_of(None, device), rate_of(gloo, device)
    if rank == 0:
        print(f"DDP and byteps.torch train as Gloo does, on {device} with bpsr {bpsr.__version__}")
        print(f"{SPEED_BYTES >> 20} MiB, GB/s a rank: bpsr {ours:.2f}, Gloo {theirs:.2f}")
        print(f"{ours / theirs:.2f} times Gloo; the target is {TARGET_OVER_GLOO}", flush=True)
    if ON_GPU and dist.is_nccl_available():
        sockets = rate_of(dist.new_group(backend="nccl", timeout=patience), device)
        if rank == 0:
            print(f"NCCL over its sockets: {sockets:.2f} GB/s", flush=True)
    dist.barrier()
    bps.shutdown()
    dist.destroy_process_group()
    assert not ON_GPU or rank != 0 or ours >= TARGET_OVER_GLOO * theirs, "the target is missed"


if __name__ == "__main__":
    if ON_GPU and not torch.cuda.is_available():
        print("this torch has no GPU")
        sys.exit(77)
    with tempfile.TemporaryDirectory() as folder:
        method = "spawn" if ON_GPU else "fork"
        torch.multiprocessing.start_processes(
            run_rank, (f"{folder}/store",), 2, start_method=method
        )
