"""Gives every DistributedDataParallel compression_hook, until the script registers another."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from ..._compression import Choice
from . import _gradients, _hook
from ._group import communicator_of

Future = torch.futures.Future[torch.Tensor]
Hook = Callable[[Any, GradBucket], Future]


class _Switch:
    """A reducer keeps its first hook for good, so it gets this, which can change."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        # Weakly, since the collector can't see through the reducer.
        self.ddp: Any = weakref.proxy(ddp)
        self.state = _hook.CompressionState()
        self.registered: tuple[Hook, object] | None = None
        self.count_of_active_ranks: Any = None
        """In a join that divides by the ranks that still train, the call that counts them."""

    def __call__(self, _: object, bucket: GradBucket) -> Future:
        if self.registered is None:
            return self._compress(bucket)
        hook, state = self.registered
        calls = _hook.calls
        future = hook(state, bucket)
        if _hook.calls == calls:
            _gradients.explain("gradients that the script's own DDP hook averages")
        return future

    def _compress(self, bucket: GradBucket) -> Future:
        group = self.state._process_group = self.ddp.process_group
        # A reducer that has a hook leaves all dividing to it.
        if (counting := self.count_of_active_ranks) is not None:
            counting.wait()
            bucket.buffer().mul_(group.size() / counting.result()[0].item())
        return _hook.compression_hook(self.state, bucket)


_switches: weakref.WeakKeyDictionary[object, _Switch] = weakref.WeakKeyDictionary()


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., None]], None]:
    """The decorated function takes the place of owner's, which it gets as its first argument."""
    plain = getattr(owner, name)

    def install(function: Callable[..., None]) -> None:
        @functools.wraps(plain)
        def replacement(*arguments: Any, **keywords: Any) -> None:
            function(plain, *arguments, **keywords)

        setattr(owner, name, replacement)

    return install


def _free_switch(reducer: object) -> _Switch | None:
    """A second hook is left to torch, which refuses it."""
    switch = _switches.get(reducer)
    return switch if switch is not None and switch.registered is None else None


def install() -> None:
    # Both the constructor and unpickling make the reducer here.
    @_wrap(DistributedDataParallel, "_ddp_init_helper")
    def _make_reducer(plain: Any, ddp: Any, *arguments: Any, **keywords: Any) -> None:
        plain(ddp, *arguments, **keywords)
        if communicator_of(ddp.process_group) is None or not Choice().compresses:
            return
        if ddp._use_python_reducer:
            _gradients.explain('DDP when torch.compile\'s optimize_ddp is "python_reducer"')
            return
        switch = _Switch(ddp)
        dist._register_comm_hook(ddp.reducer, None, switch)  # type: ignore[attr-defined]
        _switches[ddp.reducer] = switch

    @_wrap(dist, "_register_comm_hook")
    def _register(plain: Any, reducer: object, state: object, comm_hook: Hook) -> None:
        if (switch := _free_switch(reducer)) is None:
            plain(reducer, state, comm_hook)
        else:
            switch.registered = comm_hook, state

    @_wrap(dist, "_register_builtin_comm_hook")
    def _register_builtin(plain: Any, reducer: object, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        if (switch := _free_switch(reducer)) is None:
            plain(reducer, comm_hook_type)
        else:
            hook = getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook")
            switch.registered = hook, switch.ddp.process_group

    @_wrap(torch._C._distributed_c10d.Reducer, "_set_forward_pass_work_handle")
    def _note_join(plain: Any, reducer: object, counting: Any, divides_by_all: bool) -> None:
        plain(reducer, counting, divides_by_all)
        if (switch := _switches.get(reducer)) is not None:
            switch.count_of_active_ranks = None if divides_by_all else counting
