"""Push-pull and broadcast over pytrees, inside jax.jit or outside.

Each call is an ordered callback to the host, so ranks must make their calls in the same order.
Join the job with bpsr.init(), which is also here, with rank() and the like.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from . import _current, _ending, _failures, _membership
from ._arrays import Array
from ._call import choose_rule, integer
from ._compression import Coding
from ._frameworks import lists
from ._frameworks.compression_params import Params, choose
from ._frameworks.momentum import stated
from ._frameworks.states import State, States
from ._membership import init, local_rank, local_size, rank, size
from ._native import Error, Rule

__all__ = [
    "broadcast",
    "free_compression_state",
    "get_compression_state",
    "init",
    "local_rank",
    "local_size",
    "push_pull",
    "push_pull_gradients",
    "rank",
    "set_compression_state",
    "shutdown",
    "size",
]

Tree = TypeVar("Tree")

# JAX runs the callbacks on a thread of its own, in no order with the program's unnamed calls.
_CENSUS = "bpsr.jax"
_BUFFER_CALLBACK = "jax.experimental.buffer_callback"
_GRADIENT = "Gradient"

_states: dict[str, States] = collections.defaultdict(States)


def _states_of(name: str, paths: list[str], leaves: list[Any]) -> list[State]:
    """Trees of different forms never share any."""
    form = repr([paths, [(tuple(leaf.shape), str(leaf.dtype)) for leaf in leaves]])
    digest = hashlib.blake2b(form.encode(), digest_size=6).hexdigest()
    return [_states[name].of(f"{digest}.{place}") for place in range(len(leaves))]


@dataclasses.dataclass(frozen=True)
class _Operation:
    """A push-pull by rule, or else a broadcast from root."""

    name: str
    rule: Rule | None = None
    root: int = 0
    is_gradient: bool = False
    compression: str | None = None

    def _entry(self, path: str, leaf: Any, out: Any, state: State | None) -> lists.Entry:
        array = np.asarray(leaf)
        loan = array, None if out is None else np.asarray(out)
        form = lists.describe(array.dtype, array.shape)
        return lists.Entry(self.name + path, form, lambda: loan, state, self.is_gradient, state)

    def run(self, paths: list[str], outs: list[Any], factors: Any, leaves: list[Any]) -> list[Any]:
        """Each result is written to its out, or to a new array if that is None."""
        try:
            return self._exchange(paths, outs, factors, leaves)
        except Exception as error:
            _failures.note(error)  # JAX keeps it in results that the program may never read.
            raise

    def _exchange(
        self, paths: list[str], outs: list[Any], factors: Any, leaves: list[Any]
    ) -> list[Any]:
        states = _states_of(self.name, paths, leaves) if self.is_gradient else [None] * len(leaves)
        entries = list(map(self._entry, paths, leaves, outs, states))
        if self.rule is None:
            return lists.broadcast(_CENSUS, entries, self.root).results
        momentum, rate, scale = np.asarray(factors).tolist()
        coding = Coding(
            compression=self.compression, momentum=momentum, learning_rate=rate, loss_scale=scale
        )
        return lists.push_pull(_CENSUS, entries, self.rule, coding, bool(scale)).results


def _like(leaf: Any) -> Any:
    return cast(Any, jax.ShapeDtypeStruct)(leaf.shape, leaf.dtype)


def _in_order(function: Callable[..., Any], results: Any, *arguments: Any) -> Any:
    return cast(Any, io_callback)(function, results, *arguments, ordered=True)


def _by_copy(run: Callable[..., list[Any]], factors: Any, leaves: list[Any]) -> Any:
    copying = functools.partial(run, [None] * len(leaves))
    return _in_order(copying, list(map(_like, leaves)), factors, leaves)


@contextlib.contextmanager
def _borrowing() -> Iterator[None]:
    """XLA frees its buffers once a callback raises, so an interrupted one must end the job."""
    try:
        yield
    except Error:
        raise
    except BaseException as error:
        if (job := _current.peek()) is not None:
            with contextlib.suppress(Error):
                job.abort(f"{type(error).__name__} interrupted a call of bpsr.jax")
            job.shutdown()
        raise


def _in_place(run: Callable[..., list[Any]], factors: Any, leaves: list[Any]) -> Any:
    """Writes straight to XLA's buffers. That kind of callback has no order of its own, so it is
    tied between two that do."""

    def callback(context: object, outs: Any, factors: Any, leaves: list[Any]) -> None:
        np.asarray(outs[0])[...] = 0
        with _borrowing():
            run(outs[1], factors, leaves)

    factors = _in_order(lambda same: same, _like(factors), factors)
    module = importlib.import_module(_BUFFER_CALLBACK)
    results = _like(factors), list(map(_like, leaves))
    done, outs = module.buffer_callback(callback, results, has_side_effect=True)(factors, leaves)
    _in_order(lambda done: None, None, done)
    return outs


def _lends_buffers() -> bool:
    return jax.default_backend() == "cpu" and importlib.util.find_spec(_BUFFER_CALLBACK) is not None


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _trace(operation: _Operation, tree: Any, factors: tuple[Any, ...]) -> Any:
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree)
    paths = [jax.tree_util.keystr(path) for path, _ in pairs]
    given = [leaf for _, leaf in pairs]
    if operation.rule is not None and any(map(_is_key, given)):
        raise TypeError("random keys can be broadcast, but not combined; leave them out")
    leaves = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in given]
    call = _in_place if _lends_buffers() else _by_copy
    results = call(functools.partial(operation.run, paths), jnp.array(factors, jnp.float32), leaves)
    return cast(Any, structure).unflatten(
        jax.random.wrap_key_data(result, impl=jax.random.key_impl(old)) if _is_key(old) else result
        for result, old in zip(results, given, strict=True)
    )


# Jitted, so that calls outside jit are compiled once, and keep their order with those inside.
_run = jax.jit(_trace, static_argnums=0)
_NO_FACTORS = (0.0, 0.0, 0.0)


def _start(operation: _Operation, tree: Tree, factors: tuple[Any, ...] = _NO_FACTORS) -> Tree:
    _current.get()  # Says so here, and not from inside a callback, if init() has not been called.
    return cast(Tree, _run(operation, tree, factors))


def _label(name: str | None, default: str) -> str:
    if not isinstance(name, str | None):
        raise Error(f"name is {name!r}, but it must be a str or None")
    return name or default


def push_pull(
    tree: Tree, average: bool = True, name: str | None = None, *, rule: Rule | None = None
) -> Tree:
    """The mean or the sum of each leaf over the ranks, or what rule gives."""
    operation = _Operation(_label(name, "push_pull"), choose_rule(average, rule))
    return _start(operation, tree)


def push_pull_gradients(
    tree: Tree,
    average: bool = True,
    name: str | None = None,
    *,
    compression: Params = None,
    momentum: Any = None,
    learning_rate: Any = 0.0,
    loss_scale: Any = 0.0,
) -> Tree:
    """As push_pull, for gradients, which compression or BPSR_COMPRESSION may compress.

    momentum is Nesterov's, applied before compression in the optimizer's place. It and this step's
    learning_rate and loss_scale may be traced. State is kept for each name and form of tree, so
    models of the same form need different names.
    """
    choice = choose(compression)
    rule = choose_rule(average, None)
    operation = _Operation(_label(name, _GRADIENT), rule, is_gradient=True, compression=choice.text)
    return _start(operation, tree, (stated(momentum), learning_rate, loss_scale))


def broadcast(tree: Tree, root: int = 0, *, name: str | None = None) -> Tree:
    """root's tree. The others' gives only its structure, shapes and types."""
    operation = _Operation(_label(name, "broadcast"), root=integer(root, "root", 0, size() - 1))
    return _start(operation, tree)


def _finish_calls() -> None:
    """A jitted function may return before it has made its calls, on which the peers count."""
    cast(Any, jax).effects_barrier()


def shutdown() -> None:
    """As bpsr.shutdown, once JAX has made the calls that this thread has asked for."""
    try:
        if not _ending.is_failing():
            _finish_calls()
    finally:
        _membership.shutdown()


def get_compression_state(name: str | None = None) -> dict[str, Array]:
    """What the compressor holds on this rank for push_pull_gradients's name, as a pytree of bytes.

    It waits for this thread's calls, but otherwise for no other rank.
    """
    _finish_calls()
    return _states[_label(name, _GRADIENT)].save()


def set_compression_state(state: Mapping[str, Any] | None, name: str | None = None) -> None:
    """Replaces it, for the calls that this thread makes from now on. None frees it."""
    _finish_calls()
    _states[_label(name, _GRADIENT)].load(state)


def free_compression_state(name: str | None = None) -> None:
    """The name's next push-pull starts afresh."""
    set_compression_state(None, name)


_JaxError = cast(Any, jax).errors.JaxRuntimeError
_init_jax_error = _JaxError.__init__


def _init_and_read(self: BaseException, *arguments: Any) -> None:
    """JAX makes its exception when it hands a failure to the program, and at no other time."""
    _init_jax_error(self, *arguments)
    for error in _failures.quoted_in(self):
        _failures.read(error)


_JaxError.__init__ = _init_and_read


@_ending.finish_at_exit
def _finish_before_exit() -> None:
    """What JAX raises from here on, as in its own exit hooks, doesn't reach the program."""
    _JaxError.__init__ = _init_jax_error
    with contextlib.suppress(_JaxError):
        _finish_calls()
