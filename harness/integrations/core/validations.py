"""An experiment's validations, read from its trials' events since a worker opens no database."""

import collections
import math

from harness.config.sections.searcher import Searcher
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import MetricsReported, ScriptReported


class ExperimentValidations:
    def __init__(self, own: AttemptFolder, searcher: Searcher) -> None:
        self._experiment, self._own_trial = own.path.parents[1], own.path.parent.name
        self._searcher = searcher
        self._offsets: dict[AttemptFolder, int] = {}
        self._by_trial: dict[str, dict[int, float]] = collections.defaultdict(dict)

    def best(self) -> float | None:
        self._catch_up("trial-*")
        values = (value for by_batch in self._by_trial.values() for value in by_batch.values())
        return min((value for value in values if not math.isnan(value)), key=self._searcher.score, default=None)

    def has_plateaued(self) -> bool:
        """Return whether this trial's own validations have used up the searcher's patience."""
        if self._searcher.patience is None:
            return False
        self._catch_up(self._own_trial)
        return self._searcher.has_plateaued(value for _, value in sorted(self._by_trial[self._own_trial].items()))

    def _catch_up(self, trials: str) -> None:
        attempts = map(AttemptFolder, self._experiment.glob(f"{trials}/attempt-*"))
        for attempt in sorted(attempts, key=lambda each: each.number):
            self._read_new_events(attempt, self._by_trial[attempt.trial_folder.name])

    def _read_new_events(self, attempt: AttemptFolder, by_batch: dict[int, float]) -> None:
        events, self._offsets[attempt] = attempt.read_events(self._offsets.get(attempt, 0))
        for event in events:
            if not (isinstance(event, MetricsReported | ScriptReported) and event.group == "validation"):
                continue
            if isinstance(event, ScriptReported) and event.is_first:
                for superseded in [batches for batches in by_batch if batches >= event.batches]:
                    del by_batch[superseded]
            if isinstance(value := event.metrics.get(self._searcher.metric), int | float):
                by_batch[event.batches] = value
