"""A fork is an experiment that branches off another's trial. Its trunk is the training that they have in common."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from harness.config.experiment import ExperimentConfig
from harness.config.sections.length import Length
from harness.system.files import replace_durably

ON_THE_TRUNK = "trunk"  # the reason for a checkpoint that a fork saves while it replays its parent


class TrunkStretch(BaseModel):
    """The batches from `start` on were trained with these settings."""

    model_config = ConfigDict(frozen=True)

    start: int
    config: ExperimentConfig
    hparams: dict[str, Any]
    code_version: int


class Fork(BaseModel):
    """All that a fork needs to know of its parent, which may be deleted."""

    model_config = ConfigDict(frozen=True)

    experiment_id: int
    trial_id: int
    at_batch: int
    checkpoint: str | None  # the uuid of the parent's checkpoint that it starts from
    trunk: list[TrunkStretch]  # what is left to replay from there
    seed: int
    reseeds: bool
    threads: int | None
    skipped_batches: tuple[int, ...]
    validations: list[Length]  # The parent's rungs called for these, and a validation may affect the training.


class Branch(BaseModel):
    """What a worker knows of its experiment's fork."""

    until: int | None  # While it replays the trunk, it saves and pauses at this position.
    validations: list[Length]


@dataclass(frozen=True)
class Inheritance:
    """The folder with the parent's reports and files, which each of a fork's trials begins with."""

    path: Path

    @staticmethod
    def in_experiment(folder: Path) -> "Inheritance":
        return Inheritance(folder / "inherited")

    def write_reports(self, reports: list[dict[str, Any]]) -> None:
        self.path.mkdir(exist_ok=True)
        replace_durably(self.path / "reports.json", json.dumps(reports))

    def reports(self) -> list[dict[str, Any]]:
        return list(json.loads((self.path / "reports.json").read_bytes()))
