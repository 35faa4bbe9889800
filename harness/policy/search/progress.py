"""Where a search stands: a pure function of its config, its trials and their results at the rungs."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.config.experiment import ExperimentConfig
from harness.config.sections.brackets import HALVING, Bracket, brackets_of, divisor_of, stops_once
from harness.policy.search.grid import grid_size
from harness.policy.search.optuna_sampler import RANDOM_TRIALS
from harness.policy.search.rungs import Rung, by_promotion, by_stopping
from harness.records import RungEntry, State, TrialRecord

_INVALID_PER_TRIAL = 10  # beyond that, a search gives up replacing them
_FAILURES_ALIKE = 3  # if its first trials all fail in the same words, so would the rest


def planned_brackets(config: ExperimentConfig) -> list[Bracket]:
    searcher = config.searcher
    trials = grid_size(config.hyperparameters) if searcher.name == "grid" else searcher.max_trials or 1
    return brackets_of(searcher, trials)


@dataclass
class Past:
    """Stands for trials that are left out. Counts are by bracket, and a place is a bracket and a rung."""

    trials: collections.Counter[int] = field(default_factory=collections.Counter)
    invalid: collections.Counter[int] = field(default_factory=collections.Counter)
    waiting: collections.Counter[tuple[int, int]] = field(default_factory=collections.Counter)  # and unfinished
    rungs: dict[tuple[int, int], Rung] = field(default_factory=lambda: collections.defaultdict(Rung))


class SearchProgress:
    def __init__(
        self,
        config: ExperimentConfig,
        trials: Sequence[TrialRecord],
        entries: Sequence[RungEntry] = (),
        past: Past | None = None,
    ) -> None:
        self._searcher = config.searcher
        self.brackets = planned_brackets(config)
        self.trials = trials
        self._entries_of: dict[int, list[RungEntry]] = collections.defaultdict(list)
        for entry in entries:
            self._entries_of[entry.trial_id].append(entry)
        count = len(self.brackets)
        self._members = [[trial for trial in trials if trial.number % count == index] for index in range(count)]
        self._past = past or Past()
        self._made = [len(members) + self._past.trials[index] for index, members in enumerate(self._members)]

    @property
    def has_unfinished_trials(self) -> bool:
        return self._past.waiting.total() > 0 or any(trial.state is State.ACTIVE for trial in self.trials)

    def rungs_of(self, trial: TrialRecord) -> list[int]:
        """Those that its worker has to look out for."""
        has_rungs = self._searcher.name in HALVING or self._searcher.time_metric is not None
        return list(self.brackets[trial.number % len(self.brackets)].rungs) if has_rungs else []

    def standing(self, trial: TrialRecord) -> tuple[int, int]:
        """How many rungs it has entered, and past how many it may go."""
        entries = self._entries_of[trial.id]
        return len(entries), next((entry.rung for entry in entries if not entry.goes_on), len(entries))

    def counted_entries(self, trial: TrialRecord) -> list[RungEntry]:
        """One validation may enter several rungs, and counts in each only if it cleared those below."""
        cleared = self.standing(trial)[1]
        return [] if trial.is_invalid else [entry for entry in self._entries_of[trial.id] if entry.rung <= cleared]

    def held_at(self, trial: TrialRecord) -> RungEntry | None:
        """Where an unfinished trial waits, or has been stopped."""
        entries = self._entries_of[trial.id] if trial.state is State.ACTIVE else ()
        return next((entry for entry in entries if not entry.goes_on), None)

    def is_under_way(self, trial: TrialRecord) -> bool:
        return trial.state is State.ACTIVE and self.held_at(trial) is None

    def left_to_create(self) -> list[int]:
        """In each bracket."""
        if self._begins_with_like_failures() or self.lacks_its_metric():
            return [0] * len(self.brackets)
        replaces = self._searcher.name not in ("single", "grid")
        left = []
        for index, (bracket, members) in enumerate(zip(self.brackets, self._members, strict=True)):
            invalid = sum(trial.is_invalid for trial in members) + self._past.invalid[index] if replaces else 0
            left.append(max(bracket.trials + min(invalid, _INVALID_PER_TRIAL * bracket.trials) - self._made[index], 0))
        return left

    def _begins_with_like_failures(self) -> bool:
        messages = {trial.message if trial.state is State.ERROR else None for trial in self.trials[:_FAILURES_ALIKE]}
        are_alike = len(self.trials) >= _FAILURES_ALIKE and len(messages) == 1 and None not in messages
        is_sampled = self._searcher.name != "grid"  # whose first points are neighbours
        return are_alike and is_sampled and not (self._past.trials.total() or any(t.batches for t in self.trials))

    def lacks_its_metric(self) -> bool:
        """Return whether a trial has failed for want of the searcher's metric, and none has come to rest with it."""
        messages = (trial.message or "" for trial in self.trials if trial.state is State.ERROR)
        if not any(self._searcher.lack_of_its_metric in message for message in messages):
            return False
        valid = self._past.trials.total() - self._past.invalid.total()
        valid += sum(trial.state is State.COMPLETED and not trial.is_invalid for trial in self.trials)
        return not (valid or any(self._entries_of.values()))

    def room(self) -> list[int]:
        """How many more trials each bracket may have under way."""
        pairs = zip(self.brackets, self._members, strict=True)
        return [bracket.concurrency - sum(map(self.is_under_way, members)) for bracket, members in pairs]

    def next_numbers(self, most: int) -> list[int]:
        """Of the trials that could be created now. The brackets advance alike."""
        made, count = list(self._made), len(self.brackets)
        allowed = list(map(min, self.left_to_create(), self.room()))
        numbers: list[int] = []
        while len(numbers) < most and (open_ := [index for index in range(count) if allowed[index] > 0]):
            index = min(open_, key=lambda each: made[each] / self.brackets[each].trials)
            number = made[index] * count + index
            if any(trial.state is State.ACTIVE for trial in self.guides_of(number)):
                break
            numbers.append(number)
            made[index], allowed[index] = made[index] + 1, allowed[index] - 1
        return numbers

    def guides_of(self, number: int) -> list[TrialRecord]:
        """The trials whose results decide that one's hyperparameters. They never depend on which ended first."""
        if self._searcher.name != "tpe" or number < RANDOM_TRIALS:
            return []
        return [trial for trial in self.trials if trial.number <= number - self.brackets[0].concurrency]

    def decisions(self) -> dict[RungEntry, bool]:
        """Those that can be made now. Making them may allow more."""
        decided: dict[RungEntry, bool] = {}
        divisor = divisor_of(self._searcher)
        for index, left in enumerate(self.left_to_create()):
            valid = [trial for trial in self._members[index] if not trial.is_invalid]
            counted = [entry for trial in valid for entry in self.counted_entries(trial)]
            for number in range(count := len(self.brackets[index].rungs)):
                rung = self._past.rungs[index, number].joined_by(entry for entry in counted if entry.rung == number)
                failures = sum(t.state is State.ERROR and self.standing(t) == (number, number) for t in valid)
                if number == count - 1:
                    decided |= dict.fromkeys(rung.undecided, False)
                elif stops_once(self._searcher):
                    decided |= by_stopping(rung, failures, divisor)
                else:
                    more_may_come = left or any(self._may_yet_enter(trial, number) for trial in valid)
                    more_may_come = more_may_come or any(self._past.waiting[index, below] for below in range(number))
                    decided |= by_promotion(rung, failures, divisor, is_full=not more_may_come)
        return decided

    def _may_yet_enter(self, trial: TrialRecord, rung: int) -> bool:
        if (entry := self.held_at(trial)) is not None:
            return entry.goes_on is None and entry.rung < rung
        return trial.state is State.ACTIVE and self.standing(trial)[0] <= rung
