"""What scripts note about a trial and its checkpoints. It lies in the trial's folder, wherever the checkpoints are."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.files import write_durably

OF_THE_TRIAL = "trial"


@dataclass(frozen=True)
class Metadata:
    trial_folder: Path

    def read(self, subject: str) -> dict[str, Any] | None:
        """`subject` is a checkpoint's uuid, or OF_THE_TRIAL."""
        return dict(json.loads(self._file(subject).read_bytes())) if self._file(subject).exists() else None

    def write(self, subject: str, values: Mapping[str, Any]) -> None:
        draft = self._file(subject).with_suffix(".partial")
        draft.parent.mkdir(parents=True, exist_ok=True)
        write_durably(draft, [json.dumps(values).encode()])
        draft.rename(self._file(subject))

    def _file(self, subject: str) -> Path:
        return self.trial_folder / "metadata" / f"{subject}.json"
