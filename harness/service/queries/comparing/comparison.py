"""What differs among any trials: their hyperparameters, their configs, their packages and their code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from typing_extensions import TypedDict

from harness.config.secrets import Secrets
from harness.records import ExperimentRecord, State, TrialRecord
from harness.service.queries import provenance
from harness.service.queries.comparing.diff import changed_files, leaves
from harness.service.queries.lists.leaderboard import TrialRow, trial_row
from harness.service.queries.views import FileChange
from harness.store.store import Store

_DECIDE_WHAT_IS_LEARNT = ("entrypoint", "data", "optimizations")


class ComparedTrial(TypedDict):
    trial: TrialRow
    name: str | None
    seed: int
    setting: int  # Trials with the same number differ only in their seeds.
    code: int  # Trials with the same number have run the same files.


class Difference(TypedDict):
    name: str
    values: list[Any]  # one for each trial, and None where it lacks the key


class Comparison(TypedDict):
    trials: list[ComparedTrial]
    missing: list[int]  # the ids that no trial has
    hyperparameters: list[Difference]
    config: list[Difference]
    provenance: list[Difference]


@dataclass(frozen=True)
class _Side:
    trial: TrialRecord
    experiment: ExperimentRecord
    code_version: int


def _side_of(store: Store, trial: TrialRecord) -> _Side:
    experiment, attempts = store.experiment(trial.experiment_id), store.attempts(trial.id)
    return _Side(trial, experiment, attempts[-1].code_version if attempts else experiment.code_version)


def _unless_deleted(store: Store, trial_id: int) -> TrialRecord | None:
    trial = store.find_trial(trial_id)
    return trial if trial and store.experiment(trial.experiment_id).state is not State.DELETING else None


def compare(store: Store, trial_ids: Sequence[int]) -> Comparison:
    found = {number: _unless_deleted(store, number) for number in trial_ids}
    sides = [_side_of(store, trial) for trial in found.values() if trial]
    # One experiment's secret may be a plain value in another.
    hidden = Secrets.joined(side.experiment.secrets for side in sides).hidden_in
    hparams = [side.trial.hparams for side in sides]
    configs = [side.experiment.config for side in sides]
    apart: dict[str, Any] = {"hyperparameters": {}}
    origins = [_origin_of(store, side) for side in sides]
    snapshots = [store.home.snapshot_of(side.experiment, side.code_version) for side in sides]
    settings = [_setting_of(side, snapshot.source_digest()) for side, snapshot in zip(sides, snapshots, strict=True)]
    code = [snapshot.digests() for snapshot in snapshots]
    return Comparison(
        trials=[
            ComparedTrial(
                trial=trial_row(store, side.experiment, side.trial),
                name=hidden(side.experiment.config.name),
                seed=side.trial.seed,
                setting=settings.index(settings[index]),
                code=code.index(code[index]),
            )
            for index, side in enumerate(sides)
        ],
        missing=[number for number, trial in found.items() if trial is None],
        hyperparameters=_differences(hparams, hidden(hparams)),
        config=_differences([c.as_dict() | apart for c in configs], hidden([c.as_shown() | apart for c in configs])),
        provenance=_differences(origins, origins),
    )


def code_changes(store: Store, a: int, b: int) -> list[FileChange]:
    """Return how the code that trial `b` ran differs from that of trial `a`."""
    one, other = (_side_of(store, store.trial(number)) for number in (a, b))
    return changed_files(store, (one.experiment, other.experiment), (one.code_version, other.code_version))


def _setting_of(side: _Side, source_digest: str) -> str:
    experiment = side.experiment
    config = experiment.config.model_dump(include=set(_DECIDE_WHAT_IS_LEARNT))
    fork = experiment.fork and (experiment.fork.trial_id, experiment.fork.at_batch)
    start = fork or (experiment.start and experiment.start.path)
    length = experiment.config.searcher.length  # A schedule may be built from it.
    return json.dumps(
        [side.trial.hparams, config, source_digest, start, length and length.model_dump()], sort_keys=True
    )


def _origin_of(store: Store, side: _Side) -> dict[str, Any]:
    found = provenance.of_code(store, side.experiment, side.code_version)
    return {"git": found["git"] or {}, "python": found["python"], **found["packages"]} if found else {}


def _differences(real: Sequence[Mapping[str, Any]], shown: Sequence[Mapping[str, Any]]) -> list[Difference]:
    """Compare the real values, so that two secrets do not pass for equal, and return the values that may be shown."""
    real_leaves, shown_leaves = ([dict(leaves(each)) for each in side] for side in (real, shown))
    return [
        Difference(name=name, values=[each.get(name) for each in shown_leaves])
        for name in dict.fromkeys(name for each in shown_leaves for name in each)
        if len({json.dumps(each.get(name), sort_keys=True) for each in real_leaves}) > 1
    ]
