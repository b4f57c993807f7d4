"""The torch backend and byteps.torch on pretended CUDA tensors, against the same in host memory."""

import ctypes
import gc
import os
import pathlib
import queue
import sys
import threading
import time
import weakref

import bpsr
import byteps.torch as bps
import pretend
import pytest
import torch
import torch.distributed as dist
from pretend import cuda

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "backend"))
import harness

SIZE = 2


def on_both(run):
    """run(place) makes its tensors with place, here in a stream of its own. Another reads them."""
    torch.manual_seed(dist.get_rank())
    expected = run(torch.clone)
    torch.manual_seed(dist.get_rank())
    with pretend.use_stream(pretend.Stream()):
        actual = run(cuda)
        assert all(tensor.is_cuda for tensor in actual)
        actual = [tensor.cpu() for tensor in actual]
    torch.testing.assert_close(actual, list(expected), rtol=0, atol=0)


def check_backend_collectives():
    rank = dist.get_rank()

    def run(place):
        def new(*shape):
            return place(torch.randn(*shape))

        total, strided, told, reduced = new(300, 300), new(9, 8)[:, ::2], new(50), new(7)
        dist.all_reduce(total, dist.ReduceOp.AVG)
        dist.all_reduce(strided)
        dist.broadcast(told, 1)
        dist.reduce(reduced, 0, dist.ReduceOp.MAX)
        gathered, whole, part = [new(5), new(5)], new(10), new(4)
        dist.all_gather(gathered, new(5))
        dist.all_gather_into_tensor(whole, new(5))
        dist.reduce_scatter(part, [new(4), new(4)])
        collected, dealt, swapped, message = [new(3), new(3)], new(6), new(8), new(11)
        dist.gather(new(3), collected if rank == 1 else None, 1)
        dist.scatter(dealt, [new(6), new(6)] if rank == 0 else None, 0)
        dist.all_to_all_single(swapped, new(8))
        dist.send(message, 1) if rank == 0 else dist.recv(message, 0)
        own = new(5)
        for work in (dist.irecv(own, rank), dist.isend(new(10)[::2], rank)):
            work.wait()
        return [
            own,
            total,
            strided,
            told,
            reduced,
            *gathered,
            whole,
            part,
            *collected,
            dealt,
            swapped,
            message,
        ]

    on_both(run)


def check_the_stream_is_passed_and_tensors_are_held():
    stream = pretend.Stream()
    with pretend.use_stream(stream), stream.held():
        block, whole = cuda(torch.full((4,), 1.0 + dist.get_rank())), cuda(torch.zeros(8, 2))[:, 0]
        work = dist.all_gather_into_tensor(whole, block, async_op=True)
        held = weakref.ref(block)
        del block
        with pretend.use_stream(pretend.Stream()):
            dist.all_reduce(cuda(torch.ones(1)))
        gc.collect()
        assert not work.is_completed() and held() is not None
    while not work.is_completed():
        time.sleep(0.001)
    # The result was copied into place in the other stream, and only a wait orders this after it.
    with pytest.raises(AssertionError, match="without waiting"):
        whole.cpu()
    work.wait()
    assert whole.cpu().tolist() == [1.0] * 4 + [2.0] * 4


def check_threads_that_run_callbacks_have_set_their_device():
    seen = queue.SimpleQueue()

    def look(_):
        seen.put((threading.current_thread().name, pretend.device_set()))

    dist.all_reduce(cuda(torch.ones(1)))
    # A future of CUDA tensors needs a real GPU. These end only once the other rank has come.
    for looker in range(SIZE):
        if dist.get_rank() != looker:
            bpsr.barrier(name="attached")
        handle = bpsr.push_pull_async(torch.ones(1).numpy(), name="looked at")
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if dist.get_rank() == looker:
            handle.add_done_callback(look)
            future.then(look)
            bpsr.barrier(name="attached")
        handle.wait()
        future.wait()
    threads = dict(seen.get(timeout=60) for _ in range(2))
    assert threads == {"bpsr": pretend.DEVICE, "bpsr.torch": pretend.DEVICE}
    assert pretend.device_set() is None


def check_memories_must_agree():
    tensor = torch.ones(3)
    with pytest.raises(bpsr.Error, match="on a GPU"):
        dist.all_reduce(cuda(tensor) if dist.get_rank() else tensor)
    with pytest.raises(bpsr.Error, match="not on a GPU"):
        dist.all_gather_into_tensor(torch.empty(6), cuda(tensor))


def check_byteps_calls():
    assert bps.cuda_built() and bps.nccl_built()
    rank = bps.rank()

    def run(place):
        def new(*shape):
            return place(torch.randn(*shape))

        handles = [
            bps.push_pull_async(new(200, 100), name="first", priority=rank),
            bps.allreduce_async_(new(6, 4).t(), name="second", postscale_factor=0.5),
            bps.broadcast_async(new(9), 1),
            bps.allgather_async(new(2 + rank, 3), name="third"),
            bps.alltoall_async(new(4, 2), name="fourth"),
            bps.reducescatter_async(new(5, 3), postscale_factor=2.0),
        ]
        grouped = bps.grouped_allreduce_async_([new(4, 4)[::2], new(3)], name="group")
        compressed = bps.push_pull(new(33), compression=bps.Compression.fp16)
        # Another stream than the submitting one waits, and the first then follows that.
        with pretend.use_stream(other := pretend.Stream()):
            results = [*map(bps.synchronize, handles), *bps.synchronize(grouped)]
            results = [result * 1 for result in results]
        pretend.current_stream().wait_event(other.record_event())
        return [*results, compressed]

    on_both(run)


def check_byteps_optimizer():
    def run(place):
        weights = [torch.nn.Parameter(place(torch.randn(size))) for size in (100, 7)]
        named = [(f"{place.__name__} {number}", each) for number, each in enumerate(weights)]
        plain = torch.optim.SGD(weights, lr=0.1, momentum=0.9, foreach=False)
        optimizer = bps.DistributedOptimizer(plain, named)
        bps.broadcast_parameters(named, 0)
        for _ in range(2):
            optimizer.zero_grad()
            # Rank 1 has no gradient for the second, and so adds zeros.
            for weight in weights[: 2 - bps.rank()]:
                weight.grad = place(torch.randn(weight.shape))
            optimizer.step()
            if bps.rank() == 1:
                optimizer.state.clear()
            bps.broadcast_optimizer_state(optimizer, 0)
        momenta = [optimizer.state[weight]["momentum_buffer"] for weight in weights]
        return [weight.detach() for weight in weights] + momenta

    on_both(run)


def check_byteps_optimizer_with_compression_and_asynchronously():
    def run(place):
        weights = []
        for options in ({"compression_params": "topk:0.01"}, {"asynchronous": True}):
            # Whole numbers, so that the order of the ranks' updates doesn't matter.
            weight = torch.nn.Parameter(place(torch.randint(100, [20_000]).float()))
            plain = torch.optim.SGD([weight], lr=1, momentum=0.5, foreach=False)
            optimizer = bps.DistributedOptimizer(plain, **options)
            for _ in range(2):
                weight.grad = place(torch.randint(1000, weight.shape).float())
                optimizer.step()
            weights.append(weight.detach())
        bps.barrier()
        optimizer.pull_weights()
        return weights

    on_both(run)


def check_a_failure_is_an_error():
    tensor = cuda(torch.ones(10))
    if dist.get_rank() == 1:
        pretend.driver.double_fail(b"cuMemcpyDtoHAsync", 1, 214)
    with pytest.raises(bpsr.Error, match="cuMemcpyDtoHAsync failed on GPU 0") as raised:
        dist.all_reduce(tensor)
    assert raised.value.status == bpsr.Status.DEVICE


def body(rank):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if rank == 1 and "TEST_TRAINER_USES_NCCL" in os.environ:
        assert ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
    # One GPU, since the NCCL that torch has loaded is the real one.
    pretend.install(0)
    harness.init(rank, SIZE, "gpu")
    bps.init()
    for check in harness.checks_of(globals()):
        with harness.recording(check, rank):
            check()


sys.exit(any(harness.fork_ranks(SIZE, body)))
