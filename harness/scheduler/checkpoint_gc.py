"""Deletes the checkpoints that retention has marked, and uploads that were never finished."""

import math
import subprocess
import time
from dataclasses import dataclass

from harness.checkpoint.stores.remote import is_url
from harness.errors import InputError
from harness.records import CheckpointState
from harness.scheduler.experiment_storage import runner_for
from harness.store.store import Store

_SECONDS_AFTER_A_FAILURE = 30
_MOST_AT_ONCE = 200


@dataclass(frozen=True)
class _Job:
    process: "subprocess.Popen[str]"
    folder: str
    uuids: list[str]


class CheckpointCollector:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._job: _Job | None = None
        self._failed_at: dict[str, float] = {}

    @property
    def is_busy(self) -> bool:
        """A store that is out of reach keeps no scheduler alive. The next one tries again."""
        return self._job is not None and _experiments_folder(self._job.folder) not in self._failed_at

    def tidy(self) -> None:
        store = self._store
        doomed: dict[tuple[int, str], list[str]] = {}
        if self._job is not None and self._job.process.poll() is not None:
            self._finish(self._job)
        for checkpoint in store.checkpoints_in(CheckpointState.DELETING):
            if store.home.has_borrowed(checkpoint.storage):  # it is only dropped from this home's records
                store.update(checkpoint, state=CheckpointState.DELETED)
                continue
            if is_url(checkpoint.storage):
                doomed.setdefault((checkpoint.trial_id, checkpoint.storage), []).append(checkpoint.uuid)
                continue
            try:
                store.storage_of(checkpoint).delete(checkpoint.uuid)
                store.update(checkpoint, state=CheckpointState.DELETED)
            except OSError:
                store.update(checkpoint, state=CheckpointState.COMPLETED)  # still there, so retention will try again
        sql = "SELECT trial_id, storage, uuid FROM uploads JOIN attempts a ON a.id = attempt_id WHERE NOT is_running"
        for trial_id, folder, uuid in store.execute(sql).fetchall():
            if store.home.has_borrowed(folder):
                store.execute("DELETE FROM uploads WHERE uuid = ?", uuid)
            else:
                doomed.setdefault((trial_id, folder), []).append(uuid)
        for (trial_id, folder), uuids in sorted(doomed.items(), key=lambda item: self._last_failure(item[0][1])):
            if self._job is None and time.monotonic() >= self._last_failure(folder) + _SECONDS_AFTER_A_FAILURE:
                self._start(trial_id, folder, uuids[:_MOST_AT_ONCE])

    def _last_failure(self, folder: str) -> float:
        return self._failed_at.get(_experiments_folder(folder), -math.inf)

    def stop(self) -> None:
        if self._job is not None:
            self._job.process.kill()
            self._job.process.communicate()
            self._job = None

    def _start(self, trial_id: int, folder: str, uuids: list[str]) -> None:
        try:
            experiment = self._store.experiment(self._store.trial(trial_id).experiment_id)
            launch = experiment.launch if experiment.launch.has_a_shell else experiment.launch.renewed()
            runner = runner_for(experiment.config, launch)
            self._job = _Job(runner.start("delete", self._store.remote(folder), *uuids), folder, uuids)
        except (OSError, InputError):  # its Python is gone, or it has just been deleted
            self._failed_at[_experiments_folder(folder)] = time.monotonic()

    def _finish(self, job: _Job) -> None:
        self._job = None
        job.process.communicate()
        if job.process.returncode:
            self._failed_at[_experiments_folder(job.folder)] = time.monotonic()
            return
        self._failed_at.pop(_experiments_folder(job.folder), None)
        with self._store.transaction():
            for uuid in job.uuids:
                self._store.execute("UPDATE checkpoints SET state = ? WHERE uuid = ?", CheckpointState.DELETED, uuid)
                self._store.execute("DELETE FROM uploads WHERE uuid = ?", uuid)
            self._store.forget_shell_variables()


def tidy_now(store: Store) -> None:
    """For a command that has marked some while there may be no scheduler."""
    janitor = CheckpointCollector(store)
    janitor.tidy()
    while janitor.is_busy:
        time.sleep(0.05)
        janitor.tidy()
    janitor.stop()


def _experiments_folder(trials_folder: str) -> str:
    return trials_folder.rpartition("/")[0]
