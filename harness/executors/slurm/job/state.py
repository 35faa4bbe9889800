"""What a job knows of its trial without the scheduler: enough to start the next attempt, and to delete old saves."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.checkpoint.stores.local import Storage
from harness.checkpoint.stores.remote import Runner
from harness.errors import HarnessError
from harness.executors.slurm.job.attempt import INGESTED, claim, has_successor, silent_ending, successor
from harness.executors.slurm.job.folder import JOB, JobFolder
from harness.policy.restarts import Decision, NextStep, decide
from harness.policy.retention import expendable, passed_over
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
from harness.protocol.version import VERSION
from harness.system.files import exists_uncached


@dataclass
class _Saved:
    uuid: str
    trial_id: int
    batches: int
    reason: str
    size: int
    created_at: str
    folder: AttemptFolder
    offset: int  # The checkpoint's event lies at or after this offset in the event file.
    metrics: dict[str, Any] | None


class JobState:
    def __init__(self, job: JobFolder) -> None:
        self._job = job
        self._first = AttemptSpec.read(AttemptFolder(job.path.parent).spec)
        self._saved: list[_Saved] = []
        self._dropped = job.pruned()
        self._validations: dict[int, dict[str, Any]] = {}
        self._begin(AttemptFolder(job.path.parent))
        while has_successor(self.folder):
            self.catch_up()
            self._begin(successor(self.folder))

    def _begin(self, folder: AttemptFolder) -> None:
        self.folder = folder  # the job's newest attempt
        self._ended: Ended | None = None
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
                self.has_saved = True
                created_at = datetime.fromtimestamp(event.time or 0, UTC).isoformat()
                details = event.uuid, self._first.trial_id, event.batches, event.reason, event.size, created_at
                metrics = self._validations.get(event.batches) if event.takes_validation else None
                self._saved.append(_Saved(*details, self.folder, self._offset, metrics))
            case MetricsReported(group="validation"):
                self._validations[event.batches] = event.metrics
                for each in self._saved:  # A checkpoint may have been saved before the validation of its batch.
                    if each.batches == event.batches and each.metrics is None:
                        each.metrics = event.metrics
            case CheckpointDropped():
                self._dropped.add(event.uuid)
            case Started():
                names = [path.name for path in self._checkpoints(of_scripts=False)]
                if event.checkpoint_uuid in names:
                    self._dropped.update(passed_over(names, event.checkpoint_uuid))
            case RungsReached():
                self._rungs_reached = event.count
            case Ended():
                self._ended = event

    def _checkpoints(self, of_scripts: bool) -> list[Path]:
        """Return the checkpoints to resume from, furthest first."""
        own = [each for each in self._saved if (each.reason == BY_SCRIPT) == of_scripts]
        own.sort(key=lambda each: each.batches)
        paths = [self._first.storage / each.uuid for each in reversed(own)]
        paths += self._first.script_checkpoints if of_scripts else self._first.checkpoints
        paths = [path for path in paths if path.name not in self._dropped]
        # The scheduler deletes some without a word. One is always named, so that no trial quietly starts over.
        return paths[:1] + [path for path in paths[1:] if self._first.upload_to or exists_uncached(path)]

    def _rungs_cleared(self, spec: AttemptSpec) -> int:
        return max(self.folder.read_verdict()[1], spec.rungs_cleared)

    def decision(self) -> Decision:
        """Return what follows the newest attempt, which has ended."""
        spec, ending = AttemptSpec.read(self.folder.spec), self._ended or silent_ending(self.folder)
        saved = max((each.batches for each in self._saved), default=0)
        waits_at_a_rung = self._rungs_reached > self._rungs_cleared(spec)
        return decide(spec.attempt, ending, spec.restart_state, saved, spec.config, waits_at_a_rung)

    def claim_next(self) -> AttemptFolder | None:
        """Return the attempt to make now. An attempt that was begun before is fenced, and may get a successor."""
        if claim(self.folder):
            return self.folder
        self.folder.fence()
        self.catch_up()
        decision, spec = self.decision(), AttemptSpec.read(self.folder.spec)
        if decision.step not in (NextStep.RESUME, NextStep.RESTART, NextStep.REPLAY):
            return None
        checkpoints, scripts = self._checkpoints(of_scripts=False), self._checkpoints(of_scripts=True)
        uploads = {each.uuid: spec.upload_to / each.uuid for each in self._saved} if spec.upload_to else {}
        changes = {
            "version": VERSION,
            "attempt": spec.attempt + 1,
            "restarts": spec.restarts + (decision.step is NextStep.RESTART),
            "restart_state": decision.state,
            "rungs_cleared": self._rungs_cleared(spec),
            "checkpoints": checkpoints,
            "script_checkpoints": scripts,
            "downloads": self._first.downloads | uploads,
        }
        return self._create_successor(spec.model_copy(update=changes))

    def _create_successor(self, spec: AttemptSpec) -> AttemptFolder | None:
        folder = successor(self.folder)
        draft = AttemptFolder(folder.path.with_name(f"next-of-{self.folder.path.name}"))
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.path.mkdir()
        (draft.path / JOB).symlink_to(os.path.relpath(self._job.path, folder.path))
        spec.write(draft.spec)
        claim(draft)
        try:
            draft.path.rename(folder.path)
        except OSError:  # the scheduler has given this job up, and started another
            return None
        self._begin(folder)
        return folder

    def prune(self) -> None:
        """Apply retention to the checkpoints that no scheduler has seen. While one runs, only the newest are unseen."""
        spec = self._first
        live = [each for each in reversed(self._saved) if each.uuid not in self._dropped]
        ingested = {folder: folder.read_number(INGESTED) or 0 for folder in {each.folder for each in live}}
        for doomed in expendable(live, spec.config, completed_trials=(), running_trials=[spec.trial_id]):
            if doomed.offset < ingested[doomed.folder]:
                if not spec.upload_to and not (spec.storage / doomed.uuid).exists():  # The scheduler has deleted it.
                    self._dropped.add(doomed.uuid)
                continue
            self._dropped.add(doomed.uuid)
            self._job.note_pruned(doomed.uuid)
            with contextlib.suppress(OSError, HarnessError):  # If this fails, the scheduler deletes it later.
                if spec.upload_to:
                    Runner().run("delete", spec.upload_to, doomed.uuid)
                else:
                    Storage(spec.storage).delete(doomed.uuid)
