"""Marks the checkpoints that retention does not keep, and deletes them and the uploads that were never finished."""

import math
import subprocess
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.checkpoint.stores.remote import is_url, parent_location
from harness.errors import HarnessError, InputError, cause_of
from harness.policy.retention import expendable
from harness.records import CheckpointRecord, CheckpointState, ExperimentRecord, State, TrialRecord
from harness.scheduler.experiment_storage import runner_for
from harness.scheduler.launch_variables import forget_shell_variables, renewed
from harness.store.store import Store

_SECONDS_AFTER_A_FAILURE = 30
_MOST_AT_ONCE = 200


def apply_retention(store: Store, experiment: ExperimentRecord, changed: Sequence[TrialRecord] | None = None) -> None:
    """Mark checkpoints for deletion, of all trials or of the changed ones. The files go once this has committed."""
    if changed is None or experiment.config.checkpoint_storage.save_experiment_best:
        trials, checkpoints = store.trials(experiment.id), store.experiment_checkpoints(experiment.id)
    else:
        trials = [store.trial(trial.id) for trial in changed]
        checkpoints = [checkpoint for trial in trials for checkpoint in store.checkpoints(trial.id)]
    completed = {trial.id for trial in trials if trial.state is State.COMPLETED}
    failed = {trial.id for trial in trials if trial.state is State.ERROR}
    running = {attempt.trial_id for attempt in store.running_attempts()}
    doomed = expendable(checkpoints, experiment.config, completed, failed, running)
    doomed += [each for each in store.checkpoints_in(CheckpointState.DAMAGED) if each.trial_id in completed]
    needed = {*map(str, store.needed_as_starts()), *store.warm_start_locations()} if doomed else set()
    for checkpoint in doomed:
        if store.location_of(checkpoint) not in needed:
            store.update(checkpoint, state=CheckpointState.DELETING)


@dataclass(frozen=True)
class _Job:
    process: "subprocess.Popen[str]"
    folder: str
    uuids: list[str]


class CheckpointCollector:
    """Deletes the checkpoints that are marked DELETING. One that cannot be deleted stays so, and is tried again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._job: _Job | None = None
        self._failed_at: dict[str, float] = {}  # by experiment's folder, or by uuid on a disk
        self.causes: dict[str, str] = {}  # why each checkpoint on a disk could not be deleted

    @property
    def is_busy(self) -> bool:
        """Whether a deletion is worth waiting for. A store that is out of reach keeps no scheduler alive."""
        return self._job is not None and parent_location(self._job.folder) not in self._failed_at

    def collect(self) -> None:
        store = self._store
        doomed: dict[tuple[int, str], list[str]] = {}
        if self._job is not None and self._job.process.poll() is not None:
            self._finish(self._job)
        for checkpoint in store.checkpoints_in(CheckpointState.DELETING):
            if store.home.has_borrowed(checkpoint.storage):  # it is only dropped from this home's records
                store.update(checkpoint, state=CheckpointState.DELETED)
            elif is_url(checkpoint.storage):
                doomed.setdefault((checkpoint.trial_id, checkpoint.storage), []).append(checkpoint.uuid)
            elif time.monotonic() >= self._failed_at.get(checkpoint.uuid, -math.inf) + _SECONDS_AFTER_A_FAILURE:
                self._delete_from_the_disk(checkpoint)
        for trial_id, folder, uuid in store.abandoned_uploads():
            if store.home.has_borrowed(folder):
                store.forget_upload(uuid)
            else:
                doomed.setdefault((trial_id, folder), []).append(uuid)
        for (trial_id, folder), uuids in sorted(doomed.items(), key=lambda item: self._last_failure(item[0][1])):
            if self._job is None and time.monotonic() >= self._last_failure(folder) + _SECONDS_AFTER_A_FAILURE:
                self._start(trial_id, folder, uuids[:_MOST_AT_ONCE])

    def _delete_from_the_disk(self, checkpoint: CheckpointRecord) -> None:
        try:
            self._store.storage_of(checkpoint).delete(checkpoint.uuid)
        except OSError as error:
            self._failed_at[checkpoint.uuid], self.causes[checkpoint.uuid] = time.monotonic(), cause_of(error)
        else:
            self._store.update(checkpoint, state=CheckpointState.DELETED)

    def _last_failure(self, folder: str) -> float:
        return self._failed_at.get(parent_location(folder), -math.inf)

    def stop(self) -> None:
        if self._job is not None:
            self._job.process.kill()
            self._job.process.communicate()
            self._job = None

    def _start(self, trial_id: int, folder: str, uuids: list[str]) -> None:
        try:
            experiment = self._store.experiment_of(trial_id)
            launch = experiment.launch
            runner = runner_for(experiment.config, launch if launch.has_shell_variables else renewed(launch))
            self._job = _Job(runner.start("delete", self._store.remote(folder), *uuids), folder, uuids)
        except (OSError, InputError):  # The experiment's Python is gone, or the experiment was just deleted.
            self._failed_at[parent_location(folder)] = time.monotonic()

    def _finish(self, job: _Job) -> None:
        self._job = None
        job.process.communicate()
        if job.process.returncode:
            self._failed_at[parent_location(job.folder)] = time.monotonic()
            return
        self._failed_at.pop(parent_location(job.folder), None)
        with self._store.transaction():
            for uuid in job.uuids:
                self._store.forget_upload(uuid)
                if checkpoint := self._store.checkpoint_in_any_state(uuid):
                    self._store.update(checkpoint, state=CheckpointState.DELETED)
            forget_shell_variables(self._store)


def collect_now(store: Store, trial_ids: Iterable[int]) -> None:
    """Delete what is marked, for a command that cannot count on a scheduler. Raise if any of these trials' stays."""
    collector = CheckpointCollector(store)
    collector.collect()
    while collector.is_busy:
        time.sleep(0.05)
        collector.collect()
    collector.stop()
    if left := store.checkpoints_of(trial_ids, [CheckpointState.DELETING]):
        cause = collector.causes.get(left[0].uuid, "the store cannot be reached")
        others = f" and {len(left) - 1} more" if left[1:] else ""
        raise HarnessError(
            f"Cannot delete {store.location_of(left[0])}{others}: {cause}. Check that the storage is there and "
            "writable, and repeat the command. If it is gone for good, delete the experiment."
        )
