"""Makes sure that clean-up runs, and runs to its end, when the program is told to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def unwind_on_stop_signals() -> None:
    """Makes each stop signal that isn't ignored raise KeyboardInterrupt."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds stop signals back until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # Handlers and not a mask, which children would inherit.
    held: list[int] = []
    previous = {
        number: signal.signal(number, lambda caught, _frame: held.append(caught))
        for number in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
