"""Carries a search's decisions into the store: new trials, promotions, and the end of those left behind."""

import json
import math
import subprocess
from typing import Any

from harness.errors import HarnessError
from harness.policy.retention import apply_retention, best_validation
from harness.policy.search.grid import grid_point
from harness.policy.search.progress import SearchProgress
from harness.policy.search.sampling import sample_hyperparameters, trial_seed
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import ExperimentRecord, State, TrialRecord
from harness.scheduler.search_history import History, progress_of
from harness.store.store import Store

_SAMPLER_SECONDS = 300


def create_trial(store: Store, experiment: ExperimentRecord, number: int) -> TrialRecord:
    config, start = experiment.config, experiment.start or InitialCheckpoint()
    seed = trial_seed(config, number) if start.seed is None else start.seed
    values: dict[str, Any] = {"state": State.ACTIVE, "hparams": sample_hyperparameters(config, seed)}
    if config.searcher.name == "grid":
        values["hparams"] = grid_point(config.hyperparameters, number)
    elif config.searcher.name == "tpe" and (guides := progress_of(store, experiment).guides_of(number)):
        try:
            values["hparams"] = _guided_sample(store, experiment, seed, guides)
        except HarnessError as error:
            values |= {"state": State.ERROR, "message": str(error)}
    values |= {"experiment_id": experiment.id, "number": number, "seed": seed, "threads": start.threads}
    return store.trial(store.insert(TrialRecord, **values))


def _guided_sample(store: Store, experiment: ExperimentRecord, seed: int, guides: list[TrialRecord]) -> Any:
    searcher, results = experiment.config.searcher, []
    for trial in (trial for trial in guides if not trial.is_invalid):
        best = None if trial.state is State.ERROR else best_validation(store, trial, searcher)
        value = math.nan if best is None else best.metrics[searcher.metric]
        score = searcher.score(value)
        results.append((trial.hparams, math.inf if math.isnan(score) else score))
    try:
        return json.loads(
            subprocess.run(
                [experiment.launch.python, "-P", "-m", "harness.policy.search.optuna_sampler"],
                input=json.dumps({"section": experiment.config.hyperparameters, "seed": seed, "results": results}),
                env=experiment.launch.environment,
                capture_output=True,
                text=True,
                timeout=_SAMPLER_SECONDS,
                check=True,
            ).stdout
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip().rpartition("\n")[2]
        raise HarnessError(f"Optuna could not sample this trial: {cause}") from None


def decide(store: Store, experiment: ExperimentRecord, history: History) -> SearchProgress:
    """Also completes each trial that was left behind, once it has saved what it was judged on."""
    with store.transaction():
        while decisions := (progress := history.progress(experiment)).decisions():
            for entry, goes_on in decisions.items():
                history.record(entry, goes_on)
        running = {attempt.trial_id for attempt in store.running_attempts()}
        stopped = [
            trial
            for trial in progress.trials
            if (held := progress.held_at(trial)) and held.goes_on is False
            if trial.id not in running and trial.batches >= held.batches
        ]
        for trial in stopped:
            store.update(trial, state=State.COMPLETED)
        if stopped:
            apply_retention(store, experiment, stopped)
        return history.progress(experiment) if stopped else progress


def wanting_to_run(progress: SearchProgress, running: set[int]) -> list[TrialRecord]:
    """The furthest first. One that crashed at its rung has to get back there, to have a checkpoint of it."""
    idle = [trial for trial in progress.trials if trial.state is State.ACTIVE and trial.id not in running]
    ready = [trial for trial in idle if (held := progress.held_at(trial)) is None or trial.batches < held.batches]
    return sorted(ready, key=lambda trial: (-progress.standing(trial)[1], trial.id))
