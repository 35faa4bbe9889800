"""A script may train several times, as in a warm-up and a fine-tuning. Each time is a stage, with its own checkpoints.

A resumed script passes through every stage again. One that had finished takes its last checkpoint and trains nothing.
One that it had left by an exception or a `return` trains again up to that, and records nothing.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.protocol.attempt_folder import AttemptFolder
from harness.system.files import exists_uncached, replace_durably

_NO_STAGE = -1


@dataclass(frozen=True)
class Stage:
    """A stage's number, and what the stages before it have added to the trial's history."""

    number: int = 0
    steps: int = 0
    reports: int = 0
    best: float | None = None  # the score of the best validation
    has_validated: bool = False

    @classmethod
    def next_in(cls, attempt: AttemptFolder) -> Self:
        """Return the stage that comes next. A file passes it on, since the one before may be another program's."""
        file = attempt.path / "next-stage.json"
        return cls(**json.loads(file.read_text())) if exists_uncached(file) else cls()

    def make_next_in(self, attempt: AttemptFolder) -> None:
        replace_durably(attempt.path / "next-stage.json", json.dumps(dataclasses.asdict(self)))

    def checkpoints_among(self, attempt: AttemptFolder, paths: Sequence[Path]) -> list[Path]:
        return [path for path in paths if _stage_of(attempt, path.name) == self.number]

    def is_superseded(self, attempt: AttemptFolder, paths: Sequence[Path]) -> bool:
        """Return whether any of those checkpoints is of a later stage."""
        return any(_stage_of(attempt, path.name) > self.number for path in paths)

    def was_reached(self, attempt: AttemptFolder, paths: Sequence[Path]) -> bool:
        """Return whether any of those checkpoints is of this stage or a later one, and so not the Core API's."""
        has_stages = bool(paths) and exists_uncached(_mark_of_stages(attempt))
        return has_stages and any(_stage_of(attempt, path.name) >= self.number for path in paths)

    def claim(self, attempt: AttemptFolder, uuid: str, is_resumable: bool) -> None:
        """Note that the checkpoint is this stage's. Its own files may be on an object store when that is asked."""
        _mark_of_stages(attempt).touch()
        if number := self.number if is_resumable else _NO_STAGE:
            replace_durably(_note_of(attempt, uuid), str(number))


def _stage_of(attempt: AttemptFolder, uuid: str) -> int:
    note = _note_of(attempt, uuid)
    return int(note.read_text()) if exists_uncached(note) else 0


def _mark_of_stages(attempt: AttemptFolder) -> Path:
    return attempt.path.with_name("has-stages")


def _note_of(attempt: AttemptFolder, uuid: str) -> Path:
    return attempt.path.with_name(f"stage-of-{uuid}")
