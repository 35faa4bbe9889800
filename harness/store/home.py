"""The folder that holds all state, and where each thing lies in it."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import platformdirs

from harness.errors import InputError, cause_of
from harness.protocol.attempt_folder import AttemptFolder
from harness.records import ExperimentRecord
from harness.snapshots.snapshot import SnapshotFolder
from harness.system.disks import MARKER
from harness.system.files import exists_uncached, replace_durably

if TYPE_CHECKING:
    from harness.protocol.spec import AttemptSpec


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def located(cls, root: Path | None = None) -> Self:
        """Return the user's home without creating it."""
        chosen = root or os.environ.get("HARNESS_HOME") or platformdirs.user_data_dir("trial-harness")
        return cls(Path(chosen).expanduser().resolve())

    @classmethod
    def open(cls, root: Path | None = None) -> Self:
        home = cls.located(root)
        try:
            # The home is private, since it holds code, logs, and the environment that trials run in.
            home.root.mkdir(0o700, parents=True, exist_ok=True)
            home.experiments.mkdir(0o700, exist_ok=True)
            for file in (home.root / MARKER, home.database, home.scheduler_log):
                if not file.exists():
                    file.touch(0o600)
        except OSError as error:
            raise InputError(
                f"Cannot use {home.root} as the home: {cause_of(error)}. Set HARNESS_HOME to a writable folder."
            ) from None
        return home

    @property
    def database(self) -> Path:
        return self.root / "harness.db"

    @property
    def revision_file(self) -> Path:
        """The file with the database's last revision, by which an older copy of the database is noticed."""
        return self.root / "revision"

    @property
    def identity_file(self) -> Path:
        """The file that says where the home was last used, by which a move or a copy is noticed."""
        return self.root / "identity.json"

    @property
    def scheduler_lock(self) -> Path:
        return self.root / "scheduler.lock"

    @property
    def scheduler_log(self) -> Path:
        return self.root / "scheduler.log"

    @property
    def caught_up_mark(self) -> Path:
        """The file by which a new scheduler signals that it has learnt what happened before it began."""
        return self.root / "scheduler.caught-up"

    @property
    def reserve(self) -> Path:
        """The file that holds room for the database on a disk that may fill up."""
        return self.root / "reserve"

    @property
    def submission_lock(self) -> Path:
        return self.root / "submission.lock"

    @property
    def experiments(self) -> Path:
        return self.root / "experiments"

    @property
    def downloads(self) -> Path:
        """The folder for checkpoints from object stores that experiments start from."""
        return self.root / "downloads"

    @property
    def prepared_downloads(self) -> Path:
        """The folder for copies that the dashboard has yet to send, with a folder for each experiment."""
        return self.downloads / "prepared"

    @property
    def standalone(self) -> Path:
        """The folder for the output of scripts that run outside an experiment."""
        return self.root / "standalone"

    def experiment(self, experiment_id: int) -> Path:
        return self.experiments / str(experiment_id)

    def snapshot_of(self, experiment: ExperimentRecord, version: int | None = None) -> SnapshotFolder:
        """Return a version of the experiment's code, by default the one that its trials run from now on."""
        return SnapshotFolder.in_experiment(self.experiment(experiment.id), version or experiment.code_version)

    def experiment_file(self, experiment_id: int) -> Path:
        """Return the file with the experiment's record, from which a database can be rebuilt."""
        return self.experiment(experiment_id) / "experiment.json"

    def followers_lock(self, experiment_id: int) -> Path:
        return self.experiment(experiment_id) / "followers.lock"

    def trial(self, experiment_id: int, trial_id: int) -> Path:
        return self.experiment(experiment_id) / f"trial-{trial_id}"

    def tensorboard(self, experiment_id: int, trial_id: int) -> Path:
        return self.trial(experiment_id, trial_id) / "tensorboard"

    def staging(self, experiment_id: int, trial_id: int) -> Path:
        return self.trial(experiment_id, trial_id) / "staging"

    def attempt(self, experiment_id: int, trial_id: int, number: int) -> AttemptFolder:
        return AttemptFolder.in_trial(self.trial(experiment_id, trial_id), number)

    @contextlib.contextmanager
    def throwaway(self, prefix: str) -> Iterator["Home"]:
        """Yield a home that lasts for the block. It lies in this one, since /tmp may be too small for checkpoints."""
        root = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=self.root))
        try:
            yield Home.open(root)
        finally:
            shutil.rmtree(root, ignore_errors=True)

    def holds(self, stored: str) -> bool:
        """Return whether a stored path or URL lies in the home."""
        return "://" not in stored and (self.root / stored).is_relative_to(self.root)

    def note_borrowed(self, folders: list[str]) -> None:
        """Note folders of checkpoints that belong to the home that this one was copied from."""
        replace_durably(self.root / "borrowed.json", json.dumps(sorted({*self.borrowed(), *folders})))

    def borrowed(self) -> list[str]:
        file = self.root / "borrowed.json"
        return list(json.loads(file.read_text())) if exists_uncached(file) else []

    def has_borrowed(self, location: str) -> bool:
        return any(f"{location}/".startswith(f"{folder}/") for folder in self.borrowed())

    def to_stored(self, path: Path) -> str:
        """Return the path relative to the home if it can be, so that a home may be moved. `root /` undoes that."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)


def stored_location(spec: "AttemptSpec") -> str:
    """Return where an attempt saved checkpoints: a URL, or a path as `Home.to_stored` gave it at that time."""
    if spec.upload_to is not None:
        return spec.upload_to.url
    return Home(spec.home).to_stored(spec.storage)
