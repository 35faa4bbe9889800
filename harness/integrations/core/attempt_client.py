"""What the services of one Core context share: the attempt, if there is one, and where the script stands."""

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Event, EventWriter, RungsReached
from harness.protocol.spec import AttemptSpec
from harness.protocol.verdicts import Verdicts


class AttemptClient:
    def __init__(self, folder: AttemptFolder, rank: int) -> None:
        self.folder = folder
        self.spec = AttemptSpec.read(folder.spec)
        self.own = folder.rank(rank)
        self.steps = 0  # This is the furthest step that the script has reported or saved.
        self.is_held = self.was_signalled = False
        self.follows_operations = self.has_reported_its_metric = False
        self._events = EventWriter(folder.events)
        self._verdicts = Verdicts(folder, self.emit, self.spec.rungs_cleared, on_wait=lambda: None)

    def emit(self, event: Event) -> None:
        self._events.emit(event)

    def reach_rungs(self, count: int, metric: float, waits: bool) -> None:
        self.is_held = not self._verdicts.lets_pass(RungsReached(count, self.steps, metric), waits)

    def is_asked_to_stop(self) -> bool:
        is_tried = self.spec.dry_run is not None and self.steps > 0 and not self.follows_operations
        return is_tried or self.is_held or self.was_signalled or self.folder.stop_is_requested()

    def note_pause(self) -> None:
        if self.spec.dry_run is None:  # A dry run ends here instead of pausing.
            self.own.note_pause("held" if self.is_held else "paused")
