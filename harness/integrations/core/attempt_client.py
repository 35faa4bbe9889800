"""What the services of one Core context share: the attempt, if there is one, and where the script stands."""

from typing import Any

from harness.integrations.core.validations import ExperimentValidations
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.events import Event, EventWriter, RungsReached, ScriptReported
from harness.protocol.side_files.usage import Pace
from harness.protocol.spec import AttemptSpec
from harness.protocol.verdicts import Verdicts


class AttemptClient:
    def __init__(self, folder: AttemptFolder, rank: int) -> None:
        self.folder = folder
        self.spec = AttemptSpec.read(folder.spec)
        self.own = folder.rank(rank)
        self.steps = 0  # This is the furthest step that the script has reported or saved.
        self.is_held = self.was_signalled = self._has_plateaued = False
        self.follows_operations = self.has_reported_its_metric = False
        self.pace = Pace(folder, times_its_data=False)
        self.validations = ExperimentValidations(folder, self.spec.config.searcher)
        self._groups: set[str] = set()
        self._events = EventWriter(folder.events)
        self._verdicts = Verdicts(folder, self.emit, self.spec.rungs_cleared, on_wait=lambda: None)

    def emit(self, event: Event) -> None:
        self._events.emit(event)

    def record(self, group: str, steps: int, values: dict[str, Any]) -> None:
        is_first = group not in self._groups and self.folder.is_first_to(f"report {group}")
        self._groups.add(group)
        self.emit(ScriptReported(group, steps, values, is_first))
        self.steps = max(self.steps, steps)

    def reach_rungs(self, count: int, metric: float, waits: bool) -> None:
        self.is_held = not self._verdicts.lets_pass(RungsReached(count, self.steps, metric), waits)

    def look_for_a_plateau(self) -> bool:
        """Call this after a validation. On a plateau the script is asked to stop, and that completes the trial."""
        if (has_plateaued := self.validations.has_plateaued()) and self.folder.is_first_to(Mark.PLATEAUED):
            self.folder.note(f"Stopping early, since {self.spec.config.searcher.plateau_message}.")
        self._has_plateaued |= has_plateaued
        return has_plateaued

    def is_asked_to_stop(self) -> bool:
        is_tried = self.spec.dry_run is not None and self.steps > 0 and not self.follows_operations
        return is_tried or self._has_plateaued or self.is_held or self.was_signalled or self.folder.stop_is_requested()

    def finish_pace(self) -> None:
        """Record the script's last stretch of training, unless an attached loop keeps the pace itself."""
        if not self.folder.was_done(Mark.ATTACHED):
            self.pace.finish()

    def note_pause(self) -> None:
        if self.spec.dry_run is None:  # A dry run ends here instead of pausing.
            self.own.note_pause("held" if self.is_held else "paused")
