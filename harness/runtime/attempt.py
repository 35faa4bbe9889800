"""One rank's end of an attempt's folder, and the signals that ask it to pause."""

import os
import signal
from types import TracebackType

from harness.attempt.events import Event, EventWriter, Started
from harness.attempt.folder import AttemptFolder
from harness.attempt.spec import AttemptSpec
from harness.runtime.failures import ending_for
from harness.runtime.ranks.hangs import Pulse
from harness.runtime.sequencer import Requests

PAUSE_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Attempt:
    def __init__(self, folder: AttemptFolder, spec: AttemptSpec, rank: int) -> None:
        self.folder = folder
        self.spec = spec
        self.rank = rank
        self.requests = Requests()
        self.has_started = False
        self._events = EventWriter(folder.events) if rank == 0 else None
        self.rank_folder = own = folder.rank(rank) if spec.config.resources.ranks > 1 else None
        self.pulse = Pulse(own.pulse if own else None)
        self.saving_pulse = Pulse(own.saving if own else None)

    def pause_on_signals(self) -> None:
        previous = {number: signal.signal(number, self._on_signal) for number in PAUSE_SIGNALS}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)

        def restore_handlers() -> None:  # or a multiprocessing pool could never terminate its processes
            for number, handler in previous.items():
                signal.signal(number, handler)

        os.register_at_fork(after_in_child=restore_handlers)

    def _on_signal(self, *_: object) -> None:
        self.requests.pause = True

    def emit(self, event: Event) -> None:
        """Rank 0 speaks for all."""
        if self._events is not None:
            self._events.emit(event)

    def started(self, event: Started) -> None:
        self.emit(event)
        self.has_started = True
        self.poll(event.batches)

    def poll(self, batches: int) -> None:
        self.pulse.beat()
        if self.rank == 0:
            self.folder.write_progress(batches)
        if self.folder.stop_is_requested():
            self.requests.pause = True

    def announce_failure(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        """An exit handler to run before any clean-up, which may wait for ranks that will never come."""
        if error is not None and self.rank_folder is not None:
            self.rank_folder.write_ending(ending_for(error, self.has_started))
