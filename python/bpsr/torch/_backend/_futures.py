"""torch's futures for operations in flight, and how the program reads a failure from one."""

import concurrent.futures
import functools
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from ... import _failures
from ..._handle import Handle, JobThread
from ..._native import Error
from .. import _backward
from . import _profile, _threads
from ._order import Callback, Place
from ._untraced import untraced

T = TypeVar("T")
U = TypeVar("U")


def first_failure(handles: Sequence[Handle[Any]]) -> BaseException | None:
    """Of handles that are done. It stands for the others', and is not read."""
    failures = [failure for handle in handles if (failure := handle.failure) is not None]
    for failure in failures[1:]:
        if failure is not failures[0]:
            _failures.dismiss(failure)
    return failures[0] if failures else None


def outcome(handles: Sequence[Handle[Any]], result: T) -> T:
    """Waits for all before it raises, so that every tensor has been let go of."""
    if len(handles) > 1:
        for handle in handles:
            handle._refuse_endless_wait()
            handle.start_clock()
        concurrent.futures.wait(handles)
        first_failure(handles)
    for handle in handles:
        handle.wait()
    return result


def when_done(
    handles: Sequence[concurrent.futures.Future[Any]], task: Callable[[], object]
) -> None:
    """Once all are done, on any thread. The task must not wait for an operation."""
    if rest := [handle for handle in handles if not handle.done()]:
        # A handle keeps its callbacks, and the cycle would keep the task's tensors until collected.
        once = [functools.partial(when_done, rest, task)]
        rest[-1].add_done_callback(lambda _: once.pop()())
    else:
        task()


def run_after(handles: Sequence[Handle[Any]], task: Callable[[], object]) -> None:
    """Once all are done, on a thread that may wait for operations."""
    when_done(handles, lambda: _threads.run(task))


class _Carrier(RuntimeError):
    """What a future raises. Its cause is the failure, which may have passed through others."""


def _failure_behind(raised: BaseException | None) -> Error | None:
    while isinstance(raised, _Carrier):
        raised = raised.__cause__
    return raised if isinstance(raised, Error) else None


class _Failed:
    """Without Future._set_exception, C++ takes a failure for a result. This one raises when DDP
    looks for tensors in it, by pickle, or describes it. An exception would crash the process."""

    def __init__(self, carrier: _Carrier) -> None:
        self._carrier = carrier

    def throw(self) -> NoReturn:
        raise self._carrier

    __reduce__ = __repr__ = throw


_Waiting = tuple[Callable[[Any], None], "Future[Any] | None"]


@untraced
class Future(torch.futures.Future[T]):
    """One whose callbacks have a place in _order, as do those of the futures that then() gives.

    Only a future that knows its GPUs orders streams. backward is set once the backward pass that
    made the future, if one did, has succeeded.
    """

    def __init__(self, place: Place, gpus: list[Any], backward: threading.Event | None) -> None:
        super().__init__(devices=gpus)
        self._place, self._gpus, self._backward = place, gpus, backward
        self._lock = threading.RLock()
        self._waiting: list[_Waiting] = []
        self._handles: Sequence[Handle[Any]] = ()
        """Those whose outcome it is to get, from another thread."""

    def done(self) -> bool:
        """True once its operations are, as after a barrier."""
        is_due = bool(self._handles) and all(handle.done() for handle in self._handles)
        if super().done() or not is_due or isinstance(threading.current_thread(), JobThread):
            return super().done()
        # Not by wait(), whose raising of a failure would count as reading it.
        is_set = threading.Event()
        super().add_done_callback(lambda _: is_set.set())
        return is_set.wait()

    def wait(self) -> T:
        with _profile.waiting("future"):
            return self._reading(super().wait)

    def value(self) -> T:
        self.done()
        return self._reading(super().value)

    def then(self, callback: Callable[[Any], U]) -> "Future[U]":
        turn = Callback(self._place)
        child: Future[U] = Future(turn.place.next(), self._gpus, self._backward)

        def run(_: object) -> None:
            try:
                result = turn.run(callback, self)
            except BaseException as raised:
                described = _failures.describe(raised)
                child._fail(
                    f"Got the following error when running the callback: {described}", raised
                )
            else:
                child.set_result(result)
            finally:
                turn.end()

        self._attach(run, child)
        return child

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        turn = Callback(self._place)

        def run(_: object) -> None:
            try:
                turn.run(callback, self)
            except Exception as raised:
                if (failure := _failure_behind(raised)) is not None:
                    _failures.note(failure)
                traceback.print_exc()
            finally:
                turn.end()

        self._attach(run, None)

    def _reading(self, get: Callable[[], T]) -> T:
        try:
            return get()
        except _Carrier as carrier:
            if (failure := _failure_behind(carrier)) is not None:
                _failures.read(failure)
            raise

    def _attach(self, run: Callable[[Any], None], child: "Future[Any] | None") -> None:
        with self._lock:
            if not super().done():
                self._waiting.append((run, child))
                return
        self._call(run)

    def _call(self, run: Callable[[Any], None]) -> None:
        """At once, in streams that follow the result."""
        super().add_done_callback(run)

    def _fail(self, text: str, cause: BaseException) -> None:
        carrier, backward = _Carrier(text), self._backward
        carrier.__cause__ = cause
        if (failure := _failure_behind(cause)) is not None:
            _failures.note(failure)
            # C++ reads futures too: torch.jit.wait raises this, and DDP fails the backward pass.
            _failures.presume_read(
                failure,
                unless=lambda: not carrier.__traceback__ and (not backward or backward.is_set()),
            )
        if hasattr(torch._C.Future, "_set_exception"):
            self.set_exception(carrier)  # type: ignore[arg-type]
        else:
            self._set_unwrap_func(_Failed.throw)
            self.set_result(_Failed(carrier))  # type: ignore[arg-type]


def _run_callbacks(future: Future[Any] | None) -> None:
    """Of a future that is done, and of those that they complete."""
    while future is not None:
        with future._lock:
            waiting, future._waiting = future._waiting, []
        child = None
        for number, (run, child) in enumerate(waiting, 1):
            future._call(run)
            # Not in this thread, where the child's callbacks might wait for the remaining ones.
            if child is not None and number < len(waiting):
                _threads.run(functools.partial(_run_callbacks, child))
        future = child


def _watch_backward() -> threading.Event | None:
    if not _backward.is_running():
        return None
    succeeded = threading.Event()
    _backward.after_success(succeeded.set)
    return succeeded


def future_of(
    handles: Sequence[Handle[Any]],
    result: T,
    tensors: Sequence[torch.Tensor],
    place: Place | None = None,
) -> Future[T]:
    """Gives result, which holds those tensors, once all the handles have succeeded."""
    gpus = list({tensor.device for tensor in tensors if tensor.is_cuda})
    future: Future[T] = Future(place or Place(), gpus, _watch_backward())

    def settle() -> None:
        if (failure := first_failure(handles)) is not None:
            future._fail(str(failure), failure)
        elif gpus:
            # This may be the program's thread, which need not have set its device.
            with torch.cuda.device(gpus[0]):
                future.set_result(outcome(handles, result))
        else:
            future.set_result(result)
        _run_callbacks(future)

    # Whoever waits for the future can't be told from whoever only keeps it.
    for handle in handles:
        handle.start_clock()
    if all(handle.done() for handle in handles):
        settle()
    else:
        future._handles = handles
        run_after(handles, settle)
    return future


class _Collected(Future[list[Any]]):
    """collect_all's. Its value has no tensors, so the futures in it order the streams."""

    def __init__(self, own: Sequence[Future[Any]]) -> None:
        after = {order for each in own for order in each._place.after}
        super().__init__(Place(after=after), [], _watch_backward())
        self._on_gpus = [each for each in own if each._gpus]
        self._gpus = list({gpu for each in own for gpu in each._gpus})

    def _reading(self, get: Callable[[], list[Any]]) -> list[Any]:
        futures = super()._reading(get)
        for each in self._on_gpus:
            each.wait()
        return futures


@functools.cache
def follow_collect_all() -> None:
    """Has torch.futures.collect_all give one of these futures if it is given any."""
    torchs: Any = torch._C
    plain = torchs._collect_all

    @functools.wraps(plain)
    def collect_all(futures: Sequence[Any]) -> Any:
        together, futures = plain(futures), list(futures)
        if not (own := [each for each in futures if isinstance(each, Future)]):
            return together
        collected = _Collected(own)

        def settle(done: Any) -> None:
            try:
                done.value()
            except _Carrier as carrier:
                collected._fail(str(carrier), carrier)
            except Exception as raised:
                collected.set_exception(raised)  # type: ignore[arg-type]
            else:
                # Not torch's list, which has plain futures in their place.
                collected.set_result(futures)
            _threads.run(functools.partial(_run_callbacks, collected))

        together.add_done_callback(settle)
        return collected

    torchs._collect_all = untraced(collect_all)


_PASS_ON = """
def pass_on(first: Future[Any], tensors: List[Tensor]) -> List[Tensor]:
    torch.wait(first)
    return tensors

def later(first: Future[Any], tensors: List[Tensor]) -> Future[List[Tensor]]:
    return torch.jit._fork(pass_on, first, tensors)
"""


@functools.cache
def _script() -> Any:
    return torch._C.CompilationUnit(_PASS_ON)


def as_tensor_list(future: Future[Any], tensors: list[torch.Tensor]) -> Any:
    """A future that C++ finds a TensorList in. Python can only put a Python object there."""
    # Through a plain future, which has a failure that C++ sees in any version of torch.
    plain: Any = torch._C.Future
    typed = _script().later(plain.then(future, plain.value), tensors)
    # It knows no GPU, so C++'s callback would run in the default stream, unless that runs at once.
    if any(
        torch.cuda.current_stream(gpu) != torch.cuda.default_stream(gpu) for gpu in future._gpus
    ):
        typed.wait()
    return typed
