"""The words that programs use besides torch's, for bpsr and for Gloo.

Gloo is the reference for results, and is asked for nothing that it doesn't promise: it gets
contiguous tensors, and it waits wherever a program relies on the order of calls.
"""

import datetime
import functools
import os
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

PATIENCE = datetime.timedelta(seconds=60)
WORDS = ["make", "see", "overwrite", "spared", "rely_on", "finish", "then", "lag", "compiled"]
WORDS += ["new_group", "destroy", "monitored_barrier", "all_to_all"]


def leaves(value):
    return [x for each in value for x in leaves(each)] if isinstance(value, list) else [value]


class Lazy:
    """Results of functional collectives, which are waited for when they are used."""

    def __init__(self, results):
        self.results = results


class Run:
    """One program on one rank."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed * 64 + dist.get_rank())
        self.seen = []
        self.tensors = []

    def __call__(self, code):
        """Gives what the program saw, and then every tensor's last value."""
        names = {"torch": torch, "dist": dist, "funcol": funcol, "ReduceOp": dist.ReduceOp}
        names |= {"rank": dist.get_rank(), "world": dist.group.WORLD, "Lazy": Lazy}
        names |= {word: getattr(self, word) for word in WORDS}
        exec(code, names | {"__name__": "__main__"})
        self.see("every tensor at the end", self.tensors)
        return self.seen

    def make(self, shape, dtype, layout, times=1):
        low, high = {torch.bool: (0, 2), torch.uint8: (0, 4)}.get(dtype, (-3, 4))
        values = (torch.randint(low, high, shape, generator=self.generator) * times).to(dtype)
        self.tensors.append(self.lay_out(values * (1 + 2j) if dtype.is_complex else values, layout))
        return self.tensors[-1]

    def see(self, name, value):
        """Using a functional collective's result waits for it."""
        self.seen += [(name, x.clone() if torch.is_tensor(x) else x) for x in leaves(value)]

    def overwrite(self, value):
        for tensor in leaves(value):
            tensor.fill_(1)

    def finish(self, work, _way):
        if isinstance(work, Lazy):
            self.see("a functional result", work.results)
        else:
            for each in work if isinstance(work, list) else [work]:
                each.wait()


class OnGloo(Run):
    def __init__(self, seed):
        super().__init__(seed)
        self.finished = []

    def lay_out(self, values, _layout):
        return values

    def spared(self, tensor):
        """Gloo's reduce leaves partial sums in the other ranks' tensors."""
        return tensor.clone()

    def all_to_all(self, received, sent, group, async_op=False):
        """Older versions of Gloo take no lists."""
        whole = torch.stack(received)
        work = dist.all_to_all_single(whole, torch.stack(sent), group=group, async_op=True)
        work.wait()
        for tensor, block in zip(received, whole, strict=True):
            tensor.copy_(block)
        return work

    def rely_on(self, work):
        self.finish(work, "wait")

    def finish(self, work, way):
        """Each wait for a reduce-scatter would write its result again."""
        if work not in self.finished:
            self.finished.append(work)
            super().finish(work, way)

    def then(self, work, callback):
        work.wait()
        callback()
        return []

    def lag(self, _seconds):
        pass

    def compiled(self, function):
        return function

    def new_group(self, ranks):
        return _gloo_group(dist.group.WORLD, tuple(ranks))

    def destroy(self, _group):
        pass

    def monitored_barrier(self, group, wait_all_ranks):
        dist.monitored_barrier(group, wait_all_ranks=wait_all_ranks)


@functools.cache
def _gloo_group(_world, ranks):
    return dist.new_group(list(ranks), PATIENCE)


class OnBpsr(Run):
    def __init__(self, seed):
        super().__init__(seed)
        self.surroundings = []

    def __call__(self, code):
        seen = super().__call__(code)
        for memory, view in self.surroundings:
            view.fill_(1)
            assert memory.eq(1).all(), "a call wrote outside its tensor"
        return seen

    def lay_out(self, values, layout):
        if layout == "plain":
            return values
        if layout == "transposed":
            order = list(reversed(range(values.dim())))
            return values.permute(order).contiguous().permute(order)
        if layout == "offset":
            memory = values.new_ones(values.numel() + 2)
            view = memory[1:-1].view(values.shape)
        else:
            width = values.shape[-1]
            memory = values.new_ones(*values.shape[:-1], 2 * width + 1)
            view = memory[..., 1::2] if layout == "strided" else memory[..., 1 : width + 1]
        self.surroundings.append((memory, view))
        return view.copy_(values)

    def spared(self, tensor):
        return tensor

    all_to_all = staticmethod(dist.all_to_all)

    def rely_on(self, _work):
        pass

    def finish(self, work, way):
        if way == "future":
            work.get_future().wait()
        elif way == "poll":
            while not work.is_completed():
                time.sleep(0.0005)
        else:
            super().finish(work, way)

    def then(self, work, callback):
        return work.get_future().then(lambda _: callback())

    def lag(self, seconds):
        time.sleep(seconds)

    def compiled(self, function):
        return torch.compile(function, backend=os.environ.get("TEST_COMPILER", "aot_eager"))

    def new_group(self, ranks):
        return dist.new_group(ranks, PATIENCE)

    def destroy(self, group):
        dist.destroy_process_group(group)

    def monitored_barrier(self, group, wait_all_ranks):
        # Older versions of torch allow it for Gloo only.
        if hasattr(dist, "BackendBase"):
            dist.monitored_barrier(group, wait_all_ranks=wait_all_ranks)
