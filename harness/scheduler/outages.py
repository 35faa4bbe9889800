"""Holds an experiment's trials back while its home or its storage cannot be written."""

import contextlib
import sqlite3
import time
from collections.abc import Mapping
from pathlib import Path

from harness.checkpoint.stores.remote import is_url
from harness.records import ExperimentRecord
from harness.scheduler.notifications import Notifier
from harness.store.home import Home
from harness.store.store import Store
from harness.system.disks import OUT_OF_SPACE, outage_of

_SECONDS_BETWEEN_LOOKS = 1
_PASSING_SQLITE_ERRORS = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_BUSY,
)


def outage_for(store: Store, experiment: ExperimentRecord) -> str | None:
    """Return why the experiment's trials could not write now. Only a worker finds out about an object store."""
    storage = [Path(experiment.storage)] if experiment.storage and not is_url(experiment.storage) else []
    return outage_of(store.home.root, *storage)


def is_the_homes_trouble(error: Exception, home: Home) -> bool:
    """Return whether an error comes from the home's disk, so that trying again later may help."""
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorcode & 0xFF in _PASSING_SQLITE_ERRORS
    is_in_the_home = isinstance(error, OSError) and home.holds(str(error.filename or home.root))
    return (is_in_the_home and getattr(error, "errno", None) in OUT_OF_SPACE) or outage_of(home.root) is not None


class OutageWatch:
    def __init__(self, store: Store, notifier: Notifier, of_workers: Mapping[int, str]) -> None:
        """`of_workers` is kept up to date with what running trials wait for, by their ids."""
        self._store = store
        self._notifier = notifier
        self._of_workers = of_workers
        self.causes: dict[int, str] = {}  # by experiment
        self._next_look = 0.0

    def holds_back(self, experiment: ExperimentRecord) -> bool:
        """Look at the disks, and return whether the experiment must start no trial."""
        self._note(experiment, self._workers_cause(experiment) or outage_for(self._store, experiment))
        return experiment.id in self.causes

    def has_news(self) -> bool:
        """Return whether an outage has begun or ended. A storage is probed only while it is known to be out."""
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        before, self.causes = self.causes, {}
        of_the_home = outage_of(self._store.home.root, tries_writing=False)
        for experiment in self._store.busy_experiments():
            if experiment.id in before:
                self.holds_back(experiment)
            else:
                self._note(experiment, of_the_home or self._workers_cause(experiment))
        return self.causes != before

    def _workers_cause(self, experiment: ExperimentRecord) -> str | None:
        trials = self._store.trials_by_id(self._of_workers) if self._of_workers else []
        return next((self._of_workers[trial.id] for trial in trials if trial.experiment_id == experiment.id), None)

    def _note(self, experiment: ExperimentRecord, cause: str | None) -> None:
        if cause is None:
            self.causes.pop(experiment.id, None)
        else:
            self.causes[experiment.id] = cause
            self._notifier.tell_of_waiting(experiment, cause)


def show_waiting(store: Store, experiment: ExperimentRecord, cause: str | None) -> None:
    """Record what the experiment waits for. Each new cause is also noted in the log of its newest attempt."""
    if cause == experiment.waiting_for:
        return
    store.update(experiment, waiting_for=cause)
    if cause is not None and (attempt := store.newest_attempt(experiment.id)) and not attempt.is_running:
        with contextlib.suppress(OSError):
            store.folder_of(attempt).note(f"Waiting: {cause}")
