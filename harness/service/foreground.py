"""`harness run`'s side of an experiment, which goes on only for as long as that command follows it."""

import contextlib
from collections.abc import Callable, Iterator

from harness.errors import HarnessError, InputError
from harness.executors.base import Foreground
from harness.executors.registry import EXECUTORS
from harness.policy.lifecycle import Action, allows
from harness.protocol.attempt_folder import AttemptFolder
from harness.records import State, TrialRecord
from harness.scheduler.experiment_storage import make_folder_if_unused
from harness.service.submit.edits import Edits
from harness.service.submit.submission import Submission, find_or_create
from harness.store.store import Store
from harness.system.locks import holding, is_held
from harness.text import abbreviate


def foreground_for(submission: Submission) -> Foreground:
    return EXECUTORS[submission.launch.executor].foreground(submission.launch)


class ForegroundRun:
    """Finds the experiment that a submission means, or creates it paused."""

    def __init__(
        self, store: Store, submission: Submission, foreground: Foreground, fresh: bool, say: Callable[[str], None]
    ) -> None:
        self._store, self._submission, self._foreground = store, submission, foreground
        experiment, self.is_new, self.notices = find_or_create(store, submission, fresh, say)
        self.id, self.config = experiment.id, experiment.config
        self.had_completed = experiment.state is State.COMPLETED
        self.has_failed_trials = any(map(self._is_retried, store.trials(self.id)))
        # A requeued job goes on with the code that it began with.
        may_be_edited = not (self.is_new or submission.launch.allocation)
        self._edited_before = Edits(store, experiment, submission.code).everything() if may_be_edited else set()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Have the experiment run during the block. If it is already running in the background, it stays there."""
        lock = self._store.home.followers_lock(self.id)
        is_followed = is_held(lock)
        with holding(lock, shared=True):
            with self._store.transaction():
                self._activate(is_followed)
            try:
                yield
            except HarnessError:  # the scheduler has failed, so it cannot do the pausing
                with contextlib.suppress(OSError, InputError):
                    if self._store.experiment(self.id).in_foreground:
                        for folder in self._running_attempts():
                            folder.request_stop()
                raise

    def _activate(self, is_followed: bool) -> None:
        store, launch = self._store, self._submission.launch
        experiment, action = store.experiment(self.id), Action.ACTIVATE
        if experiment.state in (State.ERROR, State.COMPLETED):
            for trial in store.trials(self.id):
                if self._is_retried(trial):
                    store.reopen(trial)
                    action = Action.CONTINUE
        if not allows(experiment, action):
            return
        is_active = experiment.state is State.ACTIVE
        if is_active and is_followed and self._foreground.yields_to(experiment.launch):
            launch = experiment.launch
        in_foreground = experiment.in_foreground or not is_active or bool(launch.allocation)
        store.transition(experiment, action, in_foreground=in_foreground, launch=launch)
        if action is Action.CONTINUE:
            make_folder_if_unused(store, experiment)

    def _is_retried(self, trial: TrialRecord) -> bool:
        """Return whether to try a trial again. In a search, one that has diverged has its result."""
        return trial.has_failed if self.config.searcher.is_a_search else trial.state is State.ERROR

    def look_after(self) -> int | None:
        """Do the executor's share of following. Once a time limit is near, return the signal that stands for it."""
        self._foreground.look_after(self._store.experiment(self.id), self._running_attempts)
        return self._foreground.warning_signals[0] if self._foreground.is_out_of_time else None

    def _running_attempts(self) -> list[AttemptFolder]:
        return list(map(self._store.folder_of, self._store.running_attempts_of(self.id)))

    def refuse_an_old_result(self) -> None:
        """Raise an error if a continued trial has only now read a file that was edited while it was paused."""
        if not self._edited_before:
            return
        edits = Edits(self._store, self._store.experiment(self.id), self._submission.code)
        if files := sorted(self._edited_before.intersection(edits.that_count())):
            raise HarnessError(
                f"Experiment {self.id} completed, but it read {abbreviate(files)} as that was before your edit. "
                "The same command now starts a new one."
            )
