"""Keeps in the home's folders what the database alone would know, so that it can be rebuilt from the folders."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from harness.errors import HarnessError
from harness.records import AttemptRecord, ExperimentRecord, Record
from harness.store.database import Database, from_row, to_row
from harness.store.home import Home
from harness.system.files import exists_uncached, has_appeared, replace_durably, uncached

_MIRRORED_COLUMNS = {"state", "config", "storage", "start", "is_archived", "code_version"}


class MirroredDatabase(Database):
    """Each change to an experiment, and each new attempt, raises a revision that is also noted in a file.

    Files are written after the commit, so a database whose revision is lower than the file's is an older copy.
    """

    def __init__(self, home: Home, read_only: bool = False) -> None:
        self._changed: set[int] = set()
        self._is_revised = False
        super().__init__(home, read_only)

    def insert(self, kind: type[Record], /, **values: Any) -> int:
        with self.transaction():
            number = super().insert(kind, **values)
            if kind is ExperimentRecord:
                self._changed.add(number)
            self._is_revised |= kind in (ExperimentRecord, AttemptRecord)
            return number

    def update(self, record: Record, **values: Any) -> None:
        with self.transaction():
            super().update(record, **values)
            if isinstance(record, ExperimentRecord) and values.keys() & _MIRRORED_COLUMNS:
                self._changed.add(record.id)
                self._is_revised = True

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        self._changed, self._is_revised = set(), False
        with super().transaction():
            yield
            if self._is_revised:
                self.execute("UPDATE revision SET number = number + 1")
        if self._is_revised:
            self._write_files()

    def _write_files(self) -> None:
        """Write the mirror files under the write lock, so that the last writer of a file has the newest record."""
        with super().transaction(), contextlib.suppress(OSError):  # the database has the change in any case
            for number in self._changed:
                for experiment in self.select(ExperimentRecord, "WHERE id = ?", number):
                    self.write_experiment_file(experiment)
            if not self.is_behind_its_folders():
                replace_durably(self.home.revision_file, str(self._revision()))

    def write_experiment_file(self, experiment: ExperimentRecord) -> None:
        if (file := uncached(self.home.experiment_file(experiment.id))).parent.is_dir():
            launch = experiment.launch.without_shell_variables()
            row = to_row(dataclasses.replace(experiment, launch=launch, waiting_for=None))
            replace_durably(file, json.dumps(row))

    def read_experiment_file(self, experiment_id: int) -> ExperimentRecord | None:
        file = self.home.experiment_file(experiment_id)
        return from_row(ExperimentRecord, json.loads(file.read_text())) if exists_uncached(file) else None

    def is_behind_its_folders(self) -> bool:
        return self._noted_revision() > self._revision()  # in this order, since the file is written second

    def check_is_still_there(self) -> None:
        super().check_is_still_there()
        if self.is_behind_its_folders():
            raise HarnessError(f"An older copy has taken the place of {self.home.database}. Any command rebuilds it.")

    def catch_up_with_the_revision(self) -> None:
        self.execute("UPDATE revision SET number = max(number, ?)", self._noted_revision())

    def _revision(self) -> int:
        return int(self.execute("SELECT number FROM revision").fetchone()[0])

    def _noted_revision(self) -> int:
        return int(self.home.revision_file.read_text()) if has_appeared(self.home.revision_file) else 0
