"""Leads a fork's trials along its trunk. The first replays it with the parent's settings, and all go on from there."""

from typing import Any

from harness.checkpoint.stores.remote import is_url
from harness.config.experiment import ExperimentConfig
from harness.config.sections.checkpoint_storage import CheckpointStorage
from harness.protocol.faults import RestartState
from harness.protocol.forks import ON_THE_TRUNK, Branch, Fork, Inheritance, TrunkStretch
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.spec import AttemptSpec
from harness.records import ExperimentRecord, MetricsRecord, State, TrialRecord
from harness.store.store import Store
from harness.text import are_alike

# These say where and how a trial is looked after, and have no part in its bits.
_OF_THE_FORK = ("resources", "slurm", "notify", "max_restarts", "preemption_timeout")
_ITS_REPLAY = "its replay of trial"


def columns_of_a_trial(store: Store, fork: Fork) -> dict[str, Any]:
    """Return what a new trial of a fork takes from the parent."""
    return {
        "seed": fork.seed,
        "threads": fork.threads,
        "parent_id": fork.trial_id if store.find_trial(fork.trial_id) else None,
        "forked_at": fork.at_batch,
        "restart_state": RestartState(skipped_batches=fork.skipped_batches),
    }


def inherit_reports(store: Store, trial: TrialRecord) -> None:
    for report in Inheritance.in_experiment(store.home.experiment(trial.experiment_id)).reports():
        store.insert(MetricsRecord, trial_id=trial.id, **report)


def trunk_is_growing(store: Store, experiment: ExperimentRecord) -> bool:
    """Return whether further trials should wait. If the first has failed, each replays the trunk by itself."""
    if not (experiment.fork and experiment.fork.trunk) or store.branch_point(experiment):
        return False
    first = store.numbered_trial(experiment.id, 0)
    return first is not None and first.state is State.ACTIVE and not _has_left_the_trunk(store, first)


def _has_left_the_trunk(store: Store, trial: TrialRecord) -> bool:
    return any(each.reason != ON_THE_TRUNK for each in store.checkpoints(trial.id))


def every_rank_can_read(storage: str | None, config: ExperimentConfig) -> bool:
    """Return whether every rank can read that storage. If not, a fork starts from the home."""
    return storage is not None and not is_url(storage) and config.checkpoint_storage.save_on_rank is None


def shares_its_storage(experiment: ExperimentRecord) -> bool:
    return every_rank_can_read(experiment.storage, experiment.config)


def start_after_the_trunk(store: Store, experiment: ExperimentRecord) -> InitialCheckpoint | None:
    if (point := store.branch_point(experiment)) is None:
        return experiment.start
    return InitialCheckpoint(path=str(store.path_of(point)), keeps_position=True, trust_pickle=True)


def for_a_fork(store: Store, experiment: ExperimentRecord, trial: TrialRecord, spec: AttemptSpec) -> AttemptSpec:
    """Return the spec of the attempt that follows the trunk further, or of one that goes on from its end."""
    fork, saved = experiment.fork, store.checkpoints(trial.id)
    assert fork is not None
    changes: dict[str, Any] = {"reseeds": fork.reseeds}
    if not fork.trunk or store.branch_point(experiment) or _has_left_the_trunk(store, trial):
        on_the_trunk = {each.uuid for each in saved if each.reason == ON_THE_TRUNK}
        changes["checkpoints"] = [path for path in spec.checkpoints if path.name not in on_the_trunk]
        changes["start"] = start_after_the_trunk(store, experiment)
        return spec.model_copy(update=changes | {"branch": Branch(until=None, validations=fork.validations)})
    position = saved[0].batches if saved else fork.trunk[0].start
    stretch = next(each for each in reversed(fork.trunk) if each.start <= position)
    until = next((each.start for each in fork.trunk if each.start > position), fork.at_batch)
    if not shares_its_storage(experiment):
        changes |= {"storage": store.home.trial(experiment.id, trial.id) / "checkpoints", "upload_to": None}
    changes |= {"config": _config_on_the_trunk(experiment, stretch), "hparams": stretch.hparams}
    changes |= {"rungs": [], "rungs_cleared": 0, "branch": Branch(until=until, validations=fork.validations)}
    snapshot = store.home.snapshot_of(experiment, stretch.code_version)
    changes |= {"snapshot": snapshot.code, "code_archive": snapshot.archive, "code_version": stretch.code_version}
    return spec.model_copy(update=changes)


def _config_on_the_trunk(experiment: ExperimentRecord, stretch: TrunkStretch) -> ExperimentConfig:
    own = experiment.config
    changes = {key: getattr(own, key) for key in _OF_THE_FORK}
    changes["checkpoint_storage"] = own.checkpoint_storage if shares_its_storage(experiment) else CheckpointStorage()
    changes["runtime"] = stretch.config.runtime.model_copy(update={"executor": own.runtime.executor})
    return stretch.config.model_copy(update=changes)


def departure_from_the_parent(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> str | None:
    """Compare what the replay has reported with what the parent had, and return where they first differ."""
    assert experiment.fork is not None
    inherited = Inheritance.in_experiment(store.home.experiment(experiment.id)).reports()
    recorded = {(report["kind"], report["batches"]): report["metrics"] for report in inherited}
    for report in store.reports([trial.id], None):
        if not are_alike(recorded.get((report.kind, report.batches), report.metrics), report.metrics):
            return f"{_ITS_REPLAY} {experiment.fork.trial_id} reported other metrics at batch {report.batches}"
    return None


def departure_on_the_trunk(store: Store, experiment: ExperimentRecord) -> str | None:
    """Return how the replay that all of a fork's trials go on from has differed from the parent, if it has."""
    point = store.branch_point(experiment)
    causes = (attempt.nondeterminism or "" for attempt in (store.attempts(point.trial_id) if point else ()))
    return next((cause for cause in causes if cause.startswith(_ITS_REPLAY)), None)
