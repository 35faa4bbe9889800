"""Queries about where code and trials came from."""

from typing import cast

from harness.errors import NotFound
from harness.records import ExperimentRecord, TrialRecord
from harness.service.queries.views import ProvenanceView, SourceView
from harness.snapshots.provenance import read_provenance
from harness.store.store import Store


def checked_version(experiment: ExperimentRecord, version: int | None) -> int:
    """Return that version of the experiment's code, or else the one that it runs now."""
    if version is not None and not 1 <= version <= experiment.code_version:
        raise NotFound(
            f"Experiment {experiment.id} has no code version {version}. Give 1 to {experiment.code_version}."
        )
    return version or experiment.code_version


def of_code(store: Store, experiment: ExperimentRecord, version: int) -> ProvenanceView | None:
    if (found := read_provenance(store.home.snapshot_of(experiment, version))) is None:
        return None
    return cast(ProvenanceView, {"code_version": version, **experiment.secrets.hidden_in(found.model_dump())})


def source_of(experiment: ExperimentRecord, trial: TrialRecord) -> SourceView | None:
    if (fork := experiment.fork) is not None:
        return SourceView(kind="fork", checkpoint=fork.checkpoint, trial_id=fork.trial_id, at_batch=fork.at_batch)
    if (start := experiment.start) is None:
        return None
    return SourceView(
        kind="resume" if start.keeps_position else "warm_start",
        checkpoint=start.url or start.path,
        trial_id=trial.parent_id,
        at_batch=None,
    )
