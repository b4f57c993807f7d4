"""CrossBarrier: the next forward pass starts while gradients are still on their way.

step only promises the updates. Each is made when its parameter is next used, on the thread that
uses it, so nothing races with the program. A use through an alias would go unseen, so step makes
the updates of the parameters that have one.
"""

import collections
import copy
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..._frameworks.compression_params import Params, choose
from .. import _momentum
from . import guard
from .compression import Compression, Compressor
from .distributed import Distributed, NamedParameters, convert
from .exchange import Exchange, Recipe
from .reducer import set_gradient

# TorchScript is on its way out of torch.
_SCRIPTED: Any = getattr(torch.jit, "ScriptModule", ())


class _PromisedStep:
    """A step that is made piecemeal, with the options that the optimizer had when it was asked."""

    def __init__(self, optimizer: "_CrossBarrier", exchange: Exchange, options: Any) -> None:
        self._exchange = exchange
        self._options = options
        self._lock = threading.RLock()
        # It shares the optimizer's state, but has groups of its own.
        self._stand_in = object.__new__(optimizer._plain_class)
        vars(self._stand_in).update(vars(optimizer))
        step: Any = optimizer._plain_class.step
        # Without the wrapper that runs step hooks, which expect a whole step.
        self._step = step.__wrapped__ if getattr(step, "hooked", False) else step
        self._groups = [
            # Schedulers change a learning rate that is a tensor in place.
            {key: _snapshot(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        names = {id(parameter): name for name, parameter in optimizer._reducer.parameters()}
        self._waiting = {
            id(parameter): (parameter, names[id(parameter)], number)
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        self._arrived: collections.deque[int] | None = None
        # The use may be in a compiled model, and waiting can't be traced.
        update = torch.compiler.disable(self._update_for_use)  # type: ignore[no-untyped-call]
        for parameter, _, _ in self._waiting.values():
            guard.place(parameter, update, of_gradient=False)

    def _watch_arrivals(self) -> collections.deque[int]:
        if self._arrived is None:
            arrivals = {key: self._exchange.arrival(each[1]) for key, each in self._waiting.items()}
            arrived = self._arrived = collections.deque()
            for key, arrival in arrivals.items():
                arrival.add_done_callback(lambda _, key=key: arrived.append(key))  # type: ignore[misc]
        return self._arrived

    def _update_for_use(self, parameter: torch.Tensor) -> None:
        with self._lock:
            if id(parameter) not in self._waiting:
                return
            arrived = self._watch_arrivals()
            needed = self._exchange.arrival(self._waiting[id(parameter)][1])
            # Time that would be spent waiting goes to the updates that can be made.
            while not needed.done() and arrived:
                self._update([arrived.popleft()])
            self._update([id(parameter)])

    def rule_out_stale_reads(self) -> None:
        with self._lock:
            for parameter in [each for each, _, _ in self._waiting.values()]:
                if guard.has_alias(parameter):
                    self._update_for_use(parameter)
            for parameter, _, _ in self._waiting.values():
                guard.seal(parameter)

    def finish(self) -> None:
        with self._lock:
            self._update(list(self._waiting))

    def abandon(self) -> None:
        with self._lock:
            for parameter, _, _ in self._waiting.values():
                guard.lift(parameter, of_gradient=False)
            self._waiting.clear()

    def _update(self, keys: Iterable[int]) -> None:
        # The use may be inside any of these modes, and the optimizer's state must not be.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for key in keys:
                if key in self._waiting:
                    with torch.autocast(self._waiting[key][0].device.type, enabled=False):
                        self._update_one(key)

    def _update_one(self, key: int) -> None:
        parameter, name, number = self._waiting[key]
        total = self._exchange.result(name)
        del self._waiting[key]
        guard.lift(parameter, of_gradient=False)
        if total is None:
            return
        group = self._groups[number] | {"params": [parameter]}
        if carried := self._exchange.momentum(name):
            group = _momentum.without_momentum(self._stand_in, group, [parameter], carried)
        self._exchange.release(name)
        newer, parameter.grad = parameter.grad, None
        try:
            set_gradient(parameter, total)
            self._stand_in.param_groups = [group]
            self._step(self._stand_in, **self._options)
        finally:
            parameter.grad = newer


def _snapshot(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, torch.Tensor | tuple) else value


def _can_divide(optimizer: Distributed) -> bool:
    """Whether steps on one parameter at a time add up to its step.

    torch's own treat each alone. Another may keep a norm or a count for a whole group, and hooks
    expect a whole step.
    """
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    hooks = [*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()]
    if not all(getattr(hook, "__module__", "").startswith("bpsr.") for hook in hooks):
        return False
    return optimizer._plain_class.step.__module__.startswith("torch.optim.")


class _CrossBarrier(Distributed):
    _steps_left: int
    _promised: _PromisedStep | None = None
    _cleared: tuple[torch.Tensor, ...] = ()

    @property
    def state(self) -> Any:
        self._finish_updates()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self._finish_updates()
        vars(self)["state"] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._finish_updates()
        super().load_state_dict(state_dict)

    def _finish_updates(self) -> None:
        if self._promised is not None:
            self._promised.finish()
            self._promised = None

    def _abandon(self) -> None:
        self._lift_guards()
        if self._promised is not None:
            self._promised.abandon()
        self._promised, self._cleared = None, ()

    def _guard_gradients(self) -> None:
        """Backward leaves .grad unaveraged, so whoever looks must wait for the average."""
        self._finish_updates()
        for parameter in self._parameters_to_average():
            guard.place(parameter, self._deliver, of_gradient=True)

    def _lift_guards(self) -> None:
        for parameter in self._parameters_to_average():
            guard.lift(parameter, of_gradient=True)

    def _deliver(self, _: object = None) -> None:
        self._lift_guards()
        self._reducer.deliver()

    def synchronize(self) -> None:
        """After backward it waits for the gradients, and after step for the weights."""
        self._finish_updates()
        self._lift_guards()
        super().synchronize()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._lift_guards()
        if not set_to_none:
            # The plain loop goes on updating a parameter whose gradient is zeros.
            for parameter in self._cleared:
                if parameter.grad is None:
                    # Laid out like the parameter, as fused optimizers assume, but not a use of it.
                    with torch._C.DisableTorchFunctionSubclass():
                        parameter.grad = torch.zeros_like(parameter)
        self._cleared = ()
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        self._opt_called = True
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._finish_updates()
        self._lift_guards()
        self._track()
        if not self._is_skipping:
            self._reducer.flush()
        self._steps_left -= 1
        if self._reducer.undelivered is None or self._steps_left == 0 or not _can_divide(self):
            self._reducer.deliver()
            self._plain_class.step(self, **options)
        else:
            self._promised = _PromisedStep(self, self._reducer.undelivered, options)
        self._reducer.count_step()
        self._cleared = tuple(p for p in self._parameters_to_average() if p.grad is not None)
        for parameter in self._cleared:
            parameter.grad = None
        if self._promised is not None:
            self._promised.rule_out_stale_reads()
        return loss


def _update_own_parameters(module: torch.nn.Module, _: object) -> None:
    """For forward passes that run as TorchScript or C++, where guards see nothing."""
    for parameter in module.parameters(recurse=False):
        guard.trigger(parameter)
    for child in module.children():
        if isinstance(child, _SCRIPTED):
            for parameter in child.parameters():
                guard.trigger(parameter)


def CrossBarrier(
    model: torch.nn.Module,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
    *,
    compression_params: Params = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Distributed:
    """As DistributedOptimizer, but neither backward nor step waits for the gradients.

    step clears the gradients. It does wait if it is number num_steps, or if the optimizer has
    step hooks or is not one of torch's own.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS needs all gradients at once; use DistributedOptimizer")
    if isinstance(model, _SCRIPTED):
        raise ValueError(
            "a TorchScript model can't wait for its parameters; use DistributedOptimizer"
        )
    converted = convert(
        optimizer,
        _CrossBarrier,
        model.named_parameters() if named_parameters is None else named_parameters,
        Recipe(compression, choice=choose(compression_params), scaler=scaler),
        backward_passes_per_step,
        _steps_left=num_steps,
    )
    converted._reducer.on_close = weakref.WeakMethod(converted._guard_gradients)
    converted._reducer.on_abandon = weakref.WeakMethod(converted._abandon)
    for module in model.modules():
        is_hooked = _update_own_parameters in module._forward_pre_hooks.values()
        if not is_hooked and not isinstance(module, _SCRIPTED):
            module.register_forward_pre_hook(_update_own_parameters, prepend=True)
    return converted
