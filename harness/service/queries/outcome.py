"""Whether an experiment that has completed did all that it was asked, which decides a command's exit code."""

import math

from harness.policy.retention import best_validation
from harness.records import CheckpointState, ExperimentRecord, State
from harness.service.queries.experiments import ranked_checkpoints
from harness.service.queries.health import CheckpointHealth
from harness.store.store import Store
from harness.text import one_line


def shortfall_of(store: Store, experiment: ExperimentRecord, reads_everything: bool = False) -> str | None:
    """Return what is missing from its result. `reads_everything` checks each byte of the checkpoint that it names."""
    searcher, trials = experiment.config.searcher, store.trials(experiment.id)
    if failed := sum(trial.state is State.ERROR for trial in trials):
        return (
            f"{failed} of its {len(trials)} trials failed, so the best may not be among these. "
            f"To retry them, run it again, or use: harness experiment continue {experiment.id}"
        )
    bests = filter(None, (best_validation(store, trial, searcher) for trial in trials))
    if searcher.is_a_search and all(math.isnan(best.metrics[searcher.metric]) for best in bests):
        return f"No trial has a validation of {one_line(searcher.metric)} that is a number, so there is no best."
    kept = store.experiments_checkpoints(experiment.id)
    result = next(iter(ranked_checkpoints(store, kept, searcher) or kept), None)
    if result is not None:
        fault = CheckpointHealth(store).fault_of(result, reads_everything)
    else:
        damaged = (each for trial in trials for each in store.checkpoints(trial.id, CheckpointState.DAMAGED))
        fault = next((f"{store.location_of(each)} is damaged" for each in damaged), None)
    return fault and f"Its checkpoint is lost: {fault}. Put it back, or train again with `harness run --fresh`."
