"""One rank's end of an attempt's folder, and the signals that ask it to pause."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Event, EventWriter, Started
from harness.protocol.forks import ON_THE_TRUNK
from harness.protocol.side_files.usage import Pace
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.exits import ExitWatch
from harness.protocol.supervision.heartbeat import Heartbeat, seconds_between_looks
from harness.protocol.supervision.rank_folder import RankEnding
from harness.protocol.supervision.signals import pausing_on_signals
from harness.training.reporting.debugger import Debugger
from harness.training.reporting.failures import ending_for
from harness.training.sequencer import Requests


class Attempt:
    def __init__(self, folder: AttemptFolder, spec: AttemptSpec, rank: int, is_watched: bool) -> None:
        self.folder = folder
        self.spec = spec
        self.rank = rank
        self.requests = Requests()
        self.pace = Pace(folder)
        self._position: Callable[[], int | None] = lambda: None  # There is none until training has begun.
        self._exit_watch = ExitWatch()
        self.debugger = Debugger(spec, rank)
        self.latest_saved: Path | None = None
        self.first_signal: int | None = None
        self._events = EventWriter(folder.events) if rank == 0 else None
        self.rank_folder = own = folder.rank(rank) if is_watched else None
        self.poll_seconds = seconds = seconds_between_looks(spec)
        self.heartbeat = Heartbeat(own.heartbeat if own else None, 2 * seconds)
        self.saving_heartbeat = Heartbeat(own.saving if own else None, 2 * seconds)

    def pausing_on_signals(self) -> AbstractContextManager[None]:
        return pausing_on_signals(self._on_signal)

    def _on_signal(self, number: int) -> None:
        self.requests.pause, self.first_signal = True, self.first_signal or number

    def emit(self, event: Event) -> None:
        """Record an event. Only rank 0 writes it, on behalf of all."""
        if isinstance(event, CheckpointSaved):
            self.latest_saved = self.spec.storage / event.uuid
            event = event if self.spec.trunk_until is None else dataclasses.replace(event, reason=ON_THE_TRUNK)
        if self._events is not None:
            self._events.emit(event)

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def started(self, event: Started, position: Callable[[], int]) -> None:
        self.emit(event)
        self._position = position
        self.poll(event.batches)

    def poll(self, batches: int, is_last: bool = False) -> None:
        self.heartbeat.beat()
        if self.rank == 0:
            self.pace.note(batches, is_last)
        if self.folder.stop_is_requested():
            self.requests.pause = True

    def ending_for(self, error: BaseException) -> RankEnding:
        return ending_for(error, self._position(), self._exit_watch)

    def announce_failure(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> None:
        """Record the error. Run this exit handler before any clean-up, which may wait for ranks that never come."""
        self.debugger.examine(kind, error, frames)
        if error is not None and self.rank_folder is not None:
            self.rank_folder.write_ending(self.ending_for(error))
