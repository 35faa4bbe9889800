"""What scripts note about a trial and its checkpoints. It lies in the trial's folder, wherever the checkpoints are."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.system.files import exists_uncached, replace_durably

OF_THE_TRIAL = "trial"


@dataclass(frozen=True)
class Metadata:
    trial_folder: Path

    def read(self, subject: str) -> dict[str, Any] | None:
        """Return what is noted about `subject`, which is a checkpoint's uuid or OF_THE_TRIAL."""
        return dict(json.loads(self._file(subject).read_bytes())) if exists_uncached(self._file(subject)) else None

    def write(self, subject: str, values: Mapping[str, Any]) -> None:
        self._file(subject).parent.mkdir(parents=True, exist_ok=True)
        replace_durably(self._file(subject), json.dumps(values))

    def _file(self, subject: str) -> Path:
        return self.trial_folder / "metadata" / f"{subject}.json"
