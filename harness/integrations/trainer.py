"""`harness.Trainer`: hands a trial that a script has built to the controller."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.restore.opening import open_checkpoint
from harness.config.sections.length import Length
from harness.integrations.checkpoint_lookup import is_trusted, resolve_checkpoint
from harness.integrations.checkpoint_lookup import latest_checkpoint as latest_of
from harness.integrations.standalone import StandaloneAttempt, archive_code
from harness.integrations.trainer_context import SESSIONS
from harness.integrations.units import TrainUnit, setting_of
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.supervision.exits import PAUSED_EXIT
from harness.training.schedule import Schedule, Setting
from trial_api import PyTorchTrial, PyTorchTrialContext, TrialError

_log = logging.getLogger("harness")


class Trainer:
    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext) -> None:
        if not isinstance(trial, PyTorchTrial):
            raise TrialError(f"Trainer takes a PyTorchTrial that has been built, got {trial!r}.")
        if not isinstance(context, PyTorchTrialContext) or context not in SESSIONS:
            raise TrialError("Trainer takes the context that init() gives. Use it inside `with init() as context:`.")
        self._trial = trial
        self._session = SESSIONS[context]

    def configure_profiler(self, *args: Any, **kwargs: Any) -> None:
        _log.warning("configure_profiler has no effect. For a profile of training, use context.set_profiler.")

    def fit(
        self,
        checkpoint_period: TrainUnit | None = None,
        validation_period: TrainUnit | None = None,
        max_length: TrainUnit | None = None,
        reporting_period: TrainUnit | None = None,
        checkpoint_policy: str | None = None,
        latest_checkpoint: str | os.PathLike[str] | None = None,
        step_zero_validation: bool | None = None,
        test_mode: bool = False,
        profiling_enabled: bool = False,
        *,
        trust_pickle: bool = False,
    ) -> Path | None:
        """Train to the end, and return the folder of the last checkpoint. A pause saves, and raises SystemExit.

        What is left out comes from the experiment's config. An experiment resumes by itself, so there
        `latest_checkpoint` matters only if it names another trial's, as a warm start.
        """
        session, attempt = self._session, self._session.attempt
        is_standalone = isinstance(attempt, StandaloneAttempt)
        if checkpoint_policy not in (None, "best", "all", "none"):
            raise TrialError(f"checkpoint_policy is {checkpoint_policy!r}. Choose 'best', 'all' or 'none'.")
        if test_mode and not is_standalone:
            raise TrialError("test_mode is for a script that runs by itself. Use `harness experiment create --test`.")
        if profiling_enabled:
            _log.warning("profiling_enabled has no effect. For a profile of training, use context.set_profiler.")
        given = {
            "length": max_length and setting_of("max_length", max_length, is_a_length=True),
            "reporting": reporting_period and setting_of("reporting_period", reporting_period),
            "validation": validation_period and setting_of("validation_period", validation_period),
            "checkpointing": checkpoint_period and setting_of("checkpoint_period", checkpoint_period),
            "checkpoint_policy": checkpoint_policy,
            "validates_first": step_zero_validation,
        }
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        schedule = dataclasses.replace(Schedule.of(attempt.spec.config), **changes, saves_each_validation=False)
        schedule = _on_its_own(schedule, test_mode) if is_standalone else schedule
        if schedule.length is None:
            raise TrialError("fit() has no length. Pass max_length, as in Batch(1000), or set searcher.max_length.")
        self._trusts_pickle = trust_pickle
        name = None if latest_checkpoint is None else os.fspath(latest_checkpoint)
        with contextlib.ExitStack() as stack:
            (self._fit_standalone if is_standalone else self._fit_in_an_experiment)(schedule, name, stack)
        session.attempt.heartbeat.stop()
        return attempt.latest_saved or session.resume_path

    def _fit_in_an_experiment(self, schedule: Schedule, name: str | None, stack: contextlib.ExitStack) -> None:
        session, attempt = self._session, self._session.attempt
        if not attempt.folder.is_first_to(f"fit on rank {attempt.rank}"):
            raise TrialError(
                "fit() was called a second time, and a trial has one position. Use an experiment for each."
            )
        if name is not None and session.resume_path is None and name != latest_of(attempt.spec):
            self._start_from(
                stack.enter_context(resolve_checkpoint(name, attempt.spec, attempt.spec.storage)), resumes=False
            )
        is_finished, spec = session.train(self._trial, schedule), attempt.spec
        # What follows `fit` is for the finished trial alone, so not for an evaluation, a fork's trunk or a replay.
        if is_finished and (spec.split_to_score or spec.trunk_until):
            raise SystemExit
        if not is_finished or spec.replay:
            attempt.folder.rank(attempt.rank).note_pause("paused")
            raise SystemExit(PAUSED_EXIT)

    def _fit_standalone(self, schedule: Schedule, name: str | None, stack: contextlib.ExitStack) -> None:
        session, attempt = self._session, self._session.attempt
        if attempt.rank == 0:
            archive_code(attempt.spec)
        session.context.set_stop_requested(False)
        self._start_from(
            None if name is None else stack.enter_context(resolve_checkpoint(name, None, attempt.spec.storage)), True
        )
        stack.enter_context(attempt.pausing_on_signals())
        if not session.train(self._trial, schedule):
            if saved := attempt.latest_saved or session.resume_path:
                _log.info("Paused. To go on, give fit() latest_checkpoint=%r.", str(saved))
            raise SystemExit(128 + attempt.first_signal if attempt.first_signal else PAUSED_EXIT)

    def _start_from(self, given: Path | None, resumes: bool) -> None:
        session, attempt = self._session, self._session.attempt
        changes: dict[str, Any] = {"start": None}
        if given is not None:
            path = locate(given)[0]
            trusts = self._trusts_pickle or is_trusted(path, attempt.spec)
            changes["start"] = InitialCheckpoint(
                given=str(given), path=str(path), keeps_position=resumes, trust_pickle=trusts
            )
            if resumes and (manifest := open_checkpoint(path, trusts).manifest):
                changes["seed"] = session.context._run.seed = manifest.trial.seed  # The seed orders the data.
        attempt.spec = attempt.spec.model_copy(update=changes)
        session.choose_resume_point()


def _on_its_own(schedule: Schedule, test_mode: bool) -> Schedule:
    """Adapt the schedule to a run outside an experiment, where no searcher's metric says which checkpoint is best."""
    policy = "all" if schedule.checkpoint_policy == "best" else schedule.checkpoint_policy
    length = Setting("test_mode", Length(batches=1)) if test_mode else schedule.length
    return dataclasses.replace(
        schedule, length=length, checkpoint_policy=policy, needs_its_metric=False, is_a_test=test_mode
    )
