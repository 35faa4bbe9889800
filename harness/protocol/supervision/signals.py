"""The signals that ask an attempt to pause."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

PAUSE_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def pausing_on_signals(note: Callable[[int], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only the main thread may set handlers.
        yield
        return
    previous = {number: signal.signal(number, lambda caught, _: note(caught)) for number in PAUSE_SIGNALS}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)

    def restore_handlers() -> None:
        while previous:
            signal.signal(*previous.popitem())

    os.register_at_fork(after_in_child=restore_handlers)  # or a multiprocessing pool could never end its processes
    try:
        yield
    finally:
        restore_handlers()
