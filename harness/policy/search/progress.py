"""Where a search stands: a pure function of its config, its trials and their results at the rungs."""

import collections
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.config.experiment import ExperimentConfig
from harness.config.placeholders import UNREAD_PREFIX
from harness.policy.search.methods import method_of
from harness.policy.search.rungs import Rung
from harness.policy.search.samples import by_sample, pooled
from harness.records import RungEntry, State, TrialRecord

_INVALID_PER_TRIAL = 10  # A search replaces at most this many invalid trials for each trial that it plans.
_FAILURES_ALIKE = 3  # A search creates no more trials if this many fail first, untrained and with the same message.


class Standing(NamedTuple):
    entered: int  # how many rungs a trial has reached
    cleared: int  # how many of them it may go past


@dataclass
class TrialsAtRest:
    """Sums up the samples whose trials `SearchProgress.trials` omits, by bracket or (bracket, rung)."""

    trials: collections.Counter[int] = field(default_factory=collections.Counter)
    invalid: collections.Counter[int] = field(default_factory=collections.Counter)  # This counts samples.
    waiting: collections.Counter[tuple[int, int]] = field(default_factory=collections.Counter)  # These await a verdict.
    rungs: dict[tuple[int, int], Rung] = field(default_factory=lambda: collections.defaultdict(Rung))
    pooled: dict[RungEntry, list[RungEntry]] = field(default_factory=dict)  # a sample's entry, with its trials'


class SearchProgress:
    def __init__(
        self,
        config: ExperimentConfig,
        trials: Sequence[TrialRecord],
        entries: Sequence[RungEntry] = (),
        past: TrialsAtRest | None = None,
    ) -> None:
        self._searcher = config.searcher
        self.method = method_of(config)
        self.brackets = self.method.brackets
        self.trials = trials
        self._entries_of: dict[int, list[RungEntry]] = collections.defaultdict(list)
        for entry in entries:
            self._entries_of[entry.trial_id].append(entry)
        indices = range(len(self.brackets))
        self._members = [[trial for trial in trials if self.bracket_of(trial) == index] for index in indices]
        self._past = past or TrialsAtRest()
        self._made = [len(members) + self._past.trials[index] for index, members in enumerate(self._members)]

    @property
    def created(self) -> int:
        """How many trials there are, with those at rest."""
        return sum(self._made)

    @property
    def has_unfinished_trials(self) -> bool:
        return self._past.waiting.total() > 0 or any(trial.state is State.ACTIVE for trial in self.trials)

    def bracket_of(self, trial: TrialRecord) -> int:
        return trial.number // self._searcher.repeats % len(self.brackets)

    def rungs_of(self, trial: TrialRecord) -> list[int]:
        """Return the rungs at which the trial's worker has to report."""
        has_rungs = self.method.stops_early or self._searcher.time_metric is not None
        return list(self.brackets[self.bracket_of(trial)].rungs) if has_rungs else []

    def standing(self, trial: TrialRecord) -> Standing:
        entries = self._entries_of[trial.id]
        return Standing(len(entries), next((entry.rung for entry in entries if not entry.goes_on), len(entries)))

    def counted_entries(self, trial: TrialRecord) -> list[RungEntry]:
        """Return the entries to rank. One validation may enter several rungs, but each counts once all below clear."""
        cleared = self.standing(trial).cleared
        return [] if trial.is_invalid else [entry for entry in self._entries_of[trial.id] if entry.rung <= cleared]

    def held_at(self, trial: TrialRecord) -> RungEntry | None:
        """Return the entry at which an unfinished trial waits, or has been stopped."""
        entries = self._entries_of[trial.id] if trial.state is State.ACTIVE else ()
        return next((entry for entry in entries if not entry.goes_on), None)

    def is_under_way(self, trial: TrialRecord) -> bool:
        return trial.state is State.ACTIVE and self.held_at(trial) is None

    def left_to_create(self) -> list[int]:
        """Return how many trials each bracket has yet to create."""
        if self._begins_with_identical_failures() or self.lacks_its_metric() or self.ignores_its_samples():
            return [0] * len(self.brackets)
        left, repeats = [], self._searcher.repeats
        for index, (bracket, members) in enumerate(zip(self.brackets, self._members, strict=True)):
            invalid = len(by_sample((each for each in members if each.is_invalid), repeats)) + self._past.invalid[index]
            replaced = min(invalid, _INVALID_PER_TRIAL * bracket.samples) if self.method.draws_samples else 0
            left.append((bracket.samples + replaced) * repeats - self._made[index])
        # A search that has been enlarged may have given the first bracket more than is now its share.
        for index in range(1, len(left)):
            if left[0] < 0 < left[index]:
                taken = min(-left[0], left[index])
                left[0], left[index] = left[0] + taken, left[index] - taken
        return [max(count, 0) for count in left]

    def _begins_with_identical_failures(self) -> bool:
        messages = {trial.message if trial.has_failed else None for trial in self.trials[:_FAILURES_ALIKE]}
        are_alike = len(self.trials) >= _FAILURES_ALIKE and len(messages) == 1 and None not in messages
        has_trained = self._past.trials.total() or any(trial.batches for trial in self.trials)
        return are_alike and self.method.draws_samples and not has_trained

    def lacks_its_metric(self) -> bool:
        """Return whether a trial has failed for want of the searcher's metric, and none has come to rest with it."""
        messages = (trial.message or "" for trial in self.trials if trial.state is State.ERROR)
        if not any(self._searcher.missing_metric_prefix in message for message in messages):
            return False
        valid = self._past.trials.total() - self._past.invalid.total() * self._searcher.repeats
        valid += sum(trial.state is State.COMPLETED and not trial.is_invalid for trial in self.trials)
        return not (valid or any(self._entries_of.values()))

    def ignores_its_samples(self) -> bool:
        """Return whether a trial has failed because its script never read what the search varies."""
        return any(trial.state is State.ERROR and UNREAD_PREFIX in (trial.message or "") for trial in self.trials)

    def room(self) -> list[int]:
        """Return how many more trials each bracket may have under way."""
        pairs = zip(self.brackets, self._members, strict=True)
        return [bracket.concurrency - sum(map(self.is_under_way, members)) for bracket, members in pairs]

    def next_numbers(self, most: int) -> list[int]:
        """Return the numbers of the trials that could be created now, so that the brackets advance alike."""
        made, count, repeats = list(self._made), len(self.brackets), self._searcher.repeats
        allowed = list(map(min, self.left_to_create(), self.room()))
        numbers: list[int] = []
        while len(numbers) < most and (open_ := [index for index in range(count) if allowed[index] > 0]):
            index = min(open_, key=lambda each: made[each] // repeats / self.brackets[each].samples)
            sample, repeat = divmod(made[index], repeats)
            number = (sample * count + index) * repeats + repeat
            if any(trial.state is State.ACTIVE for trial in self.method.guides_of(number, self.trials)):
                break
            numbers.append(number)
            made[index], allowed[index] = made[index] + 1, allowed[index] - 1
        return numbers

    def ready_trials(self, running: Container[int]) -> list[TrialRecord]:
        """Return the trials that could be started, furthest first.

        A trial that crashed at its rung is among them: it has to get back there to have a checkpoint of its result.
        """
        idle = [trial for trial in self.trials if trial.state is State.ACTIVE and trial.id not in running]
        ready = [trial for trial in idle if (held := self.held_at(trial)) is None or trial.batches < held.batches]
        return sorted(ready, key=lambda trial: (-self.standing(trial).cleared, trial.id))

    def decisions(self) -> dict[RungEntry, bool]:
        """Return whether each entry that can be decided now goes on. Once recorded, more may be decidable."""
        decided: dict[RungEntry, bool] = {}
        for index, left in enumerate(self.left_to_create()):
            valid = [trial for trial in self._members[index] if not trial.is_invalid]
            samples, rungs = by_sample(valid, self._searcher.repeats), len(self.brackets[index].rungs)
            for number in range(rungs):
                entries, failures = self._entries_at(number, samples, self._members[index] if left else ())
                rung = self._past.rungs[index, number].joined_by(entries)
                more_may_come = left or any(self._may_yet_enter(trial, number) for trial in valid)
                more_may_come = more_may_come or any(self._past.waiting[index, below] for below in range(number))
                if number == rungs - 1:
                    verdicts = dict.fromkeys(rung.undecided, False)
                else:
                    verdicts = self.method.judge(rung, failures, is_full=not more_may_come)
                # A trial that comes after its sample's verdict, as when it is retried, gets that verdict.
                verdicts |= {entry: entry.goes_on for entry in entries if entry.goes_on is not None}
                for entry, goes_on in verdicts.items():
                    decided |= {
                        own: goes_on for own in entries.get(entry) or self._past.pooled[entry] if own.goes_on is None
                    }
        return decided

    def _entries_at(
        self, rung: int, samples: list[list[TrialRecord]], growing: Sequence[TrialRecord]
    ) -> tuple[dict[RungEntry, list[RungEntry]], int]:
        """Return each whole sample's entry with those of its trials, and how many samples failed on their way there."""
        repeats, on_the_way = self._searcher.repeats, Standing(entered=rung, cleared=rung)
        unfinished = {trial.id for own in by_sample(growing, repeats) if len(own) < repeats for trial in own}
        entries, failures = {}, 0
        for own in samples:
            arrived = [entry for trial in own for entry in self.counted_entries(trial) if entry.rung == rung]
            if own[0].id in unfinished or any(self._may_yet_enter(trial, rung) for trial in own):
                continue
            if arrived:
                entries[pooled(arrived, own)] = arrived
            else:
                failures += any(trial.state is State.ERROR and self.standing(trial) == on_the_way for trial in own)
        return entries, failures

    def _may_yet_enter(self, trial: TrialRecord, rung: int) -> bool:
        if (entry := self.held_at(trial)) is not None:
            return entry.goes_on is None and entry.rung < rung
        return trial.state is State.ACTIVE and self.standing(trial).entered <= rung
