"""The worker's end of an attempt's folder, and the signals that ask it to pause."""

import os
import signal

from harness.attempt.events import EventWriter, Started
from harness.attempt.folder import AttemptFolder
from harness.attempt.spec import AttemptSpec
from harness.runtime.sequencer import Requests


class Attempt:
    def __init__(self, folder: AttemptFolder) -> None:
        self.folder = folder
        self.spec = AttemptSpec.read(folder.spec)
        self.events = EventWriter(folder.events)
        self.requests = Requests()
        self.has_started = False

    def pause_on_signals(self) -> None:
        previous = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}

        def restore_handlers() -> None:  # or a multiprocessing pool could never terminate its processes
            for number, handler in previous.items():
                signal.signal(number, handler)

        os.register_at_fork(after_in_child=restore_handlers)

    def _on_signal(self, *_: object) -> None:
        self.requests.pause = True

    def started(self, event: Started) -> None:
        self.events.emit(event)
        self.has_started = True
        self.poll(event.batches)

    def poll(self, batches: int) -> None:
        self.folder.write_progress(batches)
        if self.folder.stop_is_requested():
            self.requests.pause = True
