"""Whether an experiment that has completed did all that it was asked."""

import math

from harness.errors import nearest
from harness.policy.search.samples import by_sample
from harness.protocol.events import POSITION_KEYS
from harness.records import CheckpointState
from harness.service.queries.checkpoints import ranked_records
from harness.service.queries.health import CheckpointHealth
from harness.store.store import Store
from harness.text import one_line


def shortfall_of(store: Store, experiment_id: int, reads_everything: bool = False) -> str | None:
    """Return what is missing from its result. `reads_everything` checks each byte of the checkpoint that it names."""
    searcher, trials = store.experiment(experiment_id).config.searcher, store.trials(experiment_id)
    if failed := sum(trial.has_failed for trial in trials):
        return (
            f"{failed} of its {len(trials)} trials failed, so the best may not be among these. "
            f"To retry them, run it again, or use: harness experiment continue {experiment_id}"
        )
    bests = filter(None, (store.best_validation(trial.id, searcher) for trial in trials if not trial.has_diverged))
    if searcher.is_a_search and all(math.isnan(value) for value, _ in bests):
        return f"No trial has a validation of {one_line(searcher.metric)} that is a number, so there is no best."
    if _repeats_are_alike(store, experiment_id):
        return (
            "Its repeats all reported the same values, so they tell nothing of the spread over seeds. "
            "Have the script seed itself from the trial's seed, as with `--seed {{seed}}` in the entrypoint."
        )
    kept = store.experiment_checkpoints(experiment_id)
    result = next(iter(ranked_records(store, kept, searcher) or kept), None)
    if result is not None:
        fault = CheckpointHealth(store).fault_of(result, reads_everything)
    else:
        damaged = (each for trial in trials for each in store.checkpoints(trial.id, CheckpointState.DAMAGED))
        fault = next((f"{store.location_of(each)} is damaged" for each in damaged), None)
    return fault and f"Its checkpoint is lost: {fault}. Put it back, or train again with `harness run --fresh`."


def notes_on_the_metric(store: Store, trial_id: int) -> list[str]:
    """Say so if a script has validated, and never reported the metric that would rank its checkpoints."""
    experiment, last = store.experiment_of(trial_id), store.last_report(trial_id, "validation")
    if last is None or store.recorded_best(trial_id) is not None:
        return []
    metric, values = experiment.config.searcher.metric, experiment.secrets.hidden_in_metrics(last.metrics) or {}
    names = [name for name, value in values.items() if isinstance(value, int | float) and name not in POSITION_KEYS]
    if not names or metric in names:
        return []
    return [
        f"No validation has {one_line(metric)}, so no checkpoint was kept as the best. To rank them, add "
        f"--config searcher.metric={one_line(nearest(metric, names) or names[0])}."
    ]


def _repeats_are_alike(store: Store, experiment_id: int) -> bool:
    """Return whether a script has ignored its seeds. A trial class is seeded for it, and may just draw nothing."""
    config = store.experiment(experiment_id).config
    if config.searcher.repeats == 1 or not config.entry.is_a_command:
        return False
    histories = [
        {repr([(each.kind, each.batches, each.metrics) for each in store.reports([trial.id], None)]) for trial in own}
        for own in by_sample(store.trials(experiment_id), config.searcher.repeats)
    ]
    return all(len(distinct) == 1 for distinct in histories)
