"""What one of several ranks, or a command, leaves for the process that watches it."""

import contextlib
import dataclasses
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from harness.protocol.events import Ended, Outcome
from harness.protocol.faults import Fault
from harness.system.files import exists_uncached, replace_durably, stat_uncached


@dataclass(frozen=True)
class RankEnding:
    outcome: Outcome
    message: str | None = None
    traceback: str = ""
    lost_a_peer: bool = False  # Losing a peer is always the effect of another rank's end, and never the cause.
    at: float = dataclasses.field(default_factory=time.time)
    is_silent: bool = False  # the process left no word, and this is what its watcher saw
    fault: Fault | None = None

    def as_event(self) -> Ended:
        return Ended(self.outcome, self.message, self.fault)


Pause = Literal["paused", "held"]  # a script has been told to stop


@dataclass(frozen=True)
class RankFolder:
    path: Path

    @property
    def heartbeat(self) -> Path:
        """The file that the rank touches whenever it gets something done."""
        return self.path / "pulse"

    @property
    def saving(self) -> Path:
        """The file that exists while the rank has a save in flight, and is touched as that goes on."""
        return self.path / "saving"

    @property
    def stacks(self) -> Path:
        return self.path / "stacks.txt"

    def seconds_since_saving(self) -> float:
        try:
            status = stat_uncached(self.saving)
        except OSError:
            return math.inf
        return abs(time.time() - status.st_mtime) if status else math.inf

    def write_ending(self, ending: RankEnding) -> None:
        """Record the rank's ending, unless it has one: whatever fails after the first is its effect."""
        with contextlib.suppress(OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            if not exists_uncached(self.path / "ending.json"):
                replace_durably(self.path / "ending.json", json.dumps(dataclasses.asdict(ending)))

    def note_pause(self, pause: Pause) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / pause).touch()

    def noted_pause(self) -> Pause | None:
        kinds: tuple[Pause, ...] = ("held", "paused")
        return next((pause for pause in kinds if exists_uncached(self.path / pause)), None)

    def read_ending(self) -> RankEnding | None:
        file = self.path / "ending.json"
        return TypeAdapter(RankEnding).validate_python(json.loads(file.read_text())) if exists_uncached(file) else None
