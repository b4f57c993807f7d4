"""What torch does above a backend: compiling, tracing, profiling and recording."""

import collections
import pickle

import pytest
import torch
import torch.distributed as dist
from harness import moved_bytes, needs_the_dispatcher, run_together, until
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

SIZE = 2


def check_compiled_code_has_the_graphs_that_it_has_on_gloo(ours, gloo):
    """Had Dynamo entered the backend, there would be more, or it would have failed."""

    def run(group):
        graphs = []

        def counting(graph, _):
            graphs.append(graph)
            return graph

        def step(x):
            y = (x * 2)[::2]
            dist.all_reduce(y, group=group, async_op=True).wait()
            dist.barrier(group)
            y = y.contiguous()
            dist.all_reduce(y, group=group, async_op=True).get_future().wait()
            dist.broadcast(y, 0, group)
            return y + 1

        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        torch._dynamo.reset()
        model = torch.compile(
            DistributedDataParallel(network, process_group=group), backend=counting
        )
        compiled = torch.compile(step, backend=counting)
        for number in range(3):
            batch = torch.arange(12.0).view(3, 4).sin() * (number + 1 + group.rank())
            model(batch).sin().sum().backward()
            result = compiled(batch[:1, 0])
        return result, network[0].weight.grad, len(graphs)

    assert_close(run(ours), run(gloo))


def check_tracing_and_dispatch_modes(ours, _):
    needs_the_dispatcher()

    def total(x):
        y = x.clone().t()
        dist.all_reduce(y[::2], group=ours)
        return y

    with CommDebugMode() as mode:
        total(torch.ones(3, 3))
    assert mode.get_total_counts() == 1
    for tensors in ("real", "fake"):
        graph = make_fx(total, tracing_mode=tensors)(torch.ones(3, 3))
        # The backend's own copies belong in no graph.
        assert "allreduce" in graph.code and "copy" not in graph.code
    before = moved_bytes()
    assert total(torch.ones(3, 3, device="meta")).is_meta and moved_bytes() == before


def check_a_tensor_subclass_gets_its_own_say(ours, _):
    needs_the_dispatcher()
    spread = DTensor.from_local(torch.ones(2), DeviceMesh.from_group(ours, "cpu"), [Replicate()])
    with pytest.raises(Exception, match="DTensor|sharding"):
        dist.broadcast(spread, 0, ours)
    dist.barrier(ours)


def check_a_profile_has_each_call_and_its_wait(ours, gloo):
    tensor, rank = torch.ones(10), ours.rank()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        if rank == 1:
            dist.barrier(gloo)
        work = dist.all_reduce(tensor, group=ours, async_op=True)
        with torch.profiler.record_function("meanwhile"):
            if rank == 0:
                dist.barrier(gloo)
        with torch.profiler.record_function("waiting"):
            work.wait()
        dist.broadcast(tensor, 0, ours)
        dist.send(tensor, 1, ours) if rank == 0 else dist.recv(tensor, 0, ours)
        dist.barrier(ours)
    times = {event.name: event.time_range for event in profile.events()}
    names = collections.Counter(event.name for event in profile.events())
    for kind in ("all_reduce", "broadcast", "recv" if rank else "send", "barrier"):
        assert names[f"bpsr:{kind}"] == names[f"bpsr:wait:{kind}"] == 1, names
    wait, around = times["bpsr:wait:all_reduce"], times["waiting"]
    assert around.start <= wait.start < wait.end <= around.end
    if rank == 0:
        assert times["bpsr:all_reduce"].end > times["meanwhile"].start


def check_the_flight_recorder_tells_finished_calls_from_stuck_ones(ours, gloo):
    needs_the_dispatcher()

    def states():
        entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
        own = [entry for entry in entries if entry["process_group"][0] == ours.group_name]
        return [(entry["input_sizes"], entry["state"]) for entry in own]

    dist.all_reduce(torch.ones(3), group=ours)
    if ours.rank() == 0:
        work = dist.all_reduce(torch.ones(5), group=ours, async_op=True)
        until(lambda: states() == [([[3]], "completed"), ([[5]], "scheduled")])
    dist.barrier(gloo)
    work.wait() if ours.rank() == 0 else dist.all_reduce(torch.ones(5), group=ours)
    until(lambda: states() == [([[3]], "completed"), ([[5]], "completed")])


run_together(globals(), SIZE)
