"""What a job knows of its trial without the scheduler: enough to start the next attempt, and to delete old saves."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.stores.local import Storage
from harness.checkpoint.stores.remote import Runner
from harness.errors import HarnessError
from harness.executors.slurm.job_folder import JOB, JobFolder
from harness.policy.retention import KEPT_WHILE_UNFINISHED, best_first
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import (
    BY_SCRIPT,
    CheckpointDropped,
    CheckpointSaved,
    Ended,
    Event,
    MetricsReported,
    RungsReached,
    Started,
)
from harness.protocol.spec import AttemptSpec


def silent_ending(folder: AttemptFolder) -> Ended:
    """For an attempt that was claimed and left no outcome."""
    if folder.was_signalled():
        return Ended("paused", "Slurm ended the job before the trial had saved, which spends no restart.")
    return Ended("failed", "The job ended without a word, as it does when its node fails.")


@dataclass
class _Saved:
    uuid: str
    trial_id: int
    batches: int
    is_a_scripts: bool
    folder: AttemptFolder
    offset: int  # at or before its event
    metrics: dict[str, Any] | None


class JobState:
    def __init__(self, job: JobFolder) -> None:
        self._job = job
        self._first = AttemptSpec.read(AttemptFolder(job.path.parent).spec)
        self._saved: list[_Saved] = []
        self._dropped = job.pruned()
        self._validations: dict[int, dict[str, Any]] = {}
        self._begin(AttemptFolder(job.path.parent))
        while self.folder.successor.job == job:
            self.catch_up()
            self._begin(self.folder.successor)

    def _begin(self, folder: AttemptFolder) -> None:
        self.folder = folder  # the job's newest attempt
        self.ended: Ended | None = None
        self.has_saved = False
        self._offset = self._rungs_reached = 0

    def catch_up(self) -> None:
        events, offset = self.folder.read_events(self._offset)
        for event in events:
            self._note(event)
        self._offset = offset

    def _note(self, event: Event) -> None:
        match event:
            case CheckpointSaved():
                validation, self.has_saved = self._validations.get(event.batches), True
                saved = _Saved(
                    event.uuid,
                    self._first.trial_id,
                    event.batches,
                    event.reason == BY_SCRIPT,
                    self.folder,
                    self._offset,
                    validation,
                )
                self._saved.append(saved)
            case MetricsReported(group="validation"):
                self._validations[event.batches] = event.metrics
            case CheckpointDropped():
                self._dropped.add(event.uuid)
            case Started():  # it tried the newer ones first, and passed them over
                names = [path.name for path in self._checkpoints(of_scripts=False)]
                self._dropped |= set(
                    names[: names.index(event.checkpoint_uuid)] if event.checkpoint_uuid in names else ()
                )
            case RungsReached():
                self._rungs_reached = event.count
            case Ended():
                self.ended = event

    def _checkpoints(self, of_scripts: bool) -> list[Path]:
        """Furthest first."""
        own = sorted((each for each in self._saved if each.is_a_scripts == of_scripts), key=lambda each: each.batches)
        paths = [self._first.storage / each.uuid for each in reversed(own)]
        paths += self._first.script_checkpoints if of_scripts else self._first.checkpoints
        paths = [path for path in paths if path.name not in self._dropped]
        # The scheduler deletes some without a word. One is always named, so that no trial quietly starts over.
        return paths[:1] + [path for path in paths[1:] if self._first.upload_to or path.exists()]

    @property
    def waits_at_a_rung(self) -> bool:
        cleared = max(self.folder.read_verdict()[1], AttemptSpec.read(self.folder.spec).rungs_cleared)
        return self._rungs_reached > cleared

    def claim_next(self) -> AttemptFolder | None:
        """The attempt to make now. One that was begun before is sealed, and gets a successor if it is to have one."""
        if self.folder.claim():
            return self.folder
        self.folder.seal()
        self.catch_up()
        outcome, spec = (self.ended or silent_ending(self.folder)).outcome, AttemptSpec.read(self.folder.spec)
        if not (outcome == "paused" and not self.waits_at_a_rung) and not (outcome == "failed" and spec.restarts_left):
            return None
        checkpoints, scripts = self._checkpoints(of_scripts=False), self._checkpoints(of_scripts=True)
        uploads = {each.uuid: spec.upload_to / each.uuid for each in self._saved} if spec.upload_to else {}
        changes = {
            "attempt": spec.attempt + 1,
            "restarts_left": spec.restarts_left - (outcome == "failed"),
            "rungs_cleared": max(self.folder.read_verdict()[1], spec.rungs_cleared),
            "checkpoints": checkpoints,
            "script_checkpoints": scripts,
            "downloads": self._first.downloads | uploads,
        }
        return self._create_successor(spec.model_copy(update=changes))

    def _create_successor(self, spec: AttemptSpec) -> AttemptFolder | None:
        successor = self.folder.successor
        draft = AttemptFolder(successor.path.with_name(f"next-of-{self.folder.path.name}"))
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.path.mkdir()
        (draft.path / JOB).symlink_to(os.path.relpath(self._job.path, successor.path))
        spec.write(draft.spec)
        draft.claim()
        try:
            draft.path.rename(successor.path)
        except OSError:  # the scheduler has given this job up, and started another
            return None
        self._begin(successor)
        return successor

    def prune(self) -> None:
        """Retention, for the checkpoints that no scheduler has seen. With one at work, those are only the newest."""
        spec, policy = self._first, self._first.config.checkpoint_storage
        live = [each for each in reversed(self._saved) if each.uuid not in self._dropped and not each.is_a_scripts]
        ingested = {folder: folder.read_ingested() for folder in {each.folder for each in live}}
        unseen = [each for each in live if each.offset >= ingested[each.folder]]
        kept = live[: max(policy.save_trial_latest, KEPT_WHILE_UNFINISHED)]
        kept += best_first(live, spec.config.searcher)[: max(policy.save_trial_best, policy.save_experiment_best)]
        for doomed in (each for each in unseen if each not in kept):
            self._dropped.add(doomed.uuid)
            self._job.note_pruned(doomed.uuid)
            with contextlib.suppress(OSError, HarnessError):  # then the scheduler will
                if spec.upload_to:
                    Runner().run("delete", spec.upload_to, doomed.uuid)
                else:
                    Storage(spec.storage).delete(doomed.uuid)
