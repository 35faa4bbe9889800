"""Brings a worker's events into the store. Each batch commits with its file offset, so none counts twice."""

from harness.policy.retention import apply_retention
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import (
    BY_SCRIPT,
    CheckpointDropped,
    CheckpointSaved,
    Ended,
    Event,
    MetricsReported,
    RungsReached,
    ScriptReported,
    Started,
    UploadBegun,
)
from harness.records import (
    AttemptRecord,
    CheckpointRecord,
    CheckpointState,
    MetricsRecord,
    TrialRecord,
)
from harness.store.database import now
from harness.store.store import Store


def ingest(store: Store, attempt: AttemptRecord, folder: AttemptFolder, with_retention: bool = True) -> None:
    events, offset = folder.read_events(attempt.events_read)
    if offset == attempt.events_read:
        return
    has_saved = any(isinstance(event, CheckpointSaved) for event in events)
    if job := folder.job if has_saved else None:
        folder.write_ingested(offset)
    with store.transaction():
        for event in events:
            _record(store, attempt, event)
            _note_position(store, attempt.trial_id, event)
        store.update(attempt, events_read=offset)
        for uuid in job.pruned() if job else ():
            _record(store, attempt, CheckpointDropped(uuid, is_damaged=False))
        if has_saved and with_retention:
            trial = store.trial(attempt.trial_id)
            apply_retention(store, store.experiment(trial.experiment_id), [trial])


def _record(store: Store, attempt: AttemptRecord, event: Event) -> None:
    trial_id = attempt.trial_id
    match event:
        case Started():
            _supersede(store, store.trial(trial_id), event)
        case MetricsReported():
            values = {"number": event.number, "kind": event.group, "batches": event.batches, "metrics": event.metrics}
            store.insert(MetricsRecord, trial_id=trial_id, **values)
        case CheckpointSaved():
            store.insert(
                CheckpointRecord,
                uuid=event.uuid,
                trial_id=trial_id,
                state=CheckpointState.COMPLETED,
                batches=event.batches,
                storage=attempt.storage,
                size=event.size,
                reason=event.reason,
                # Its own copy: `continue` drops a closing validation from the history, but it stays true of this.
                metrics=store.validation_at(trial_id, event.batches),
                created_at=now(),
            )
            store.execute("DELETE FROM uploads WHERE uuid = ?", event.uuid)
        case ScriptReported():
            _record_scripts_report(store, trial_id, event)
        case CheckpointDropped():
            state = CheckpointState.DAMAGED if event.is_damaged else CheckpointState.DELETING
            store.execute(
                "UPDATE checkpoints SET state = ? WHERE uuid = ? AND trial_id = ? AND state != 'DELETED'",
                state,
                event.uuid,
                trial_id,
            )
        case UploadBegun():
            store.execute("INSERT INTO uploads (uuid, attempt_id) VALUES (?, ?)", event.uuid, attempt.id)
        case RungsReached():
            _enter_rungs(store, store.trial(trial_id), event)
        case Ended():
            store.update(attempt, outcome=event.outcome, message=event.message)


def _note_position(store: Store, trial_id: int, event: Event) -> None:
    if isinstance(event, MetricsReported | ScriptReported) and event.group == "validation":  # after its checkpoint
        sql = "UPDATE checkpoints SET metrics = ? WHERE trial_id = ? AND batches = ? AND (metrics ISNULL OR reason = ?)"
        store.execute(sql, store.validation_at(trial_id, event.batches), trial_id, event.batches, BY_SCRIPT)
    if isinstance(event, MetricsReported | ScriptReported | CheckpointSaved):
        store.execute("UPDATE trials SET batches = max(batches, ?) WHERE id = ?", event.batches, trial_id)


def _record_scripts_report(store: Store, trial_id: int, event: ScriptReported) -> None:
    """Such reports count down from -1, apart from the numbers that a controller keeps in its checkpoints."""
    place, own = (trial_id, event.group, event.batches), "FROM metrics WHERE trial_id = ? AND kind = ? AND number < 0"
    if event.is_first:
        store.execute(f"DELETE {own} AND batches >= ?", *place)
    if earlier := store.select(MetricsRecord, f"SELECT * {own} AND batches = ?", *place):
        store.update(earlier[0], metrics=earlier[0].metrics | event.metrics)
    else:
        lowest = store.execute("SELECT min(number) FROM metrics WHERE trial_id = ?", trial_id).fetchone()[0]
        number = min(lowest or 0, 0) - 1
        store.insert(
            MetricsRecord,
            trial_id=trial_id,
            number=number,
            kind=event.group,
            batches=event.batches,
            metrics=event.metrics,
        )


def _enter_rungs(store: Store, trial: TrialRecord, event: RungsReached) -> None:
    score = store.experiment(trial.experiment_id).config.searcher.score(event.metric)
    sql = "INSERT OR IGNORE INTO rung_entries (trial_id, rung, batches, score) VALUES (?, ?, ?, ?)"
    for rung in range(event.count):
        store.execute(sql, trial.id, rung, event.batches, float(score))  # SQLite stores NaN as NULL


def _supersede(store: Store, trial: TrialRecord, start: Started) -> None:
    store.execute("DELETE FROM metrics WHERE trial_id = ? AND number >= ?", trial.id, start.reports)
    for checkpoint in (each for each in store.checkpoints(trial.id) if each.reason != BY_SCRIPT):
        if checkpoint.uuid == start.checkpoint_uuid:
            break
        store.update(checkpoint, state=CheckpointState.DAMAGED)  # the worker tried it first, and passed it over
    store.update(trial, batches=start.batches, total_batches=start.total_batches, epoch_length=start.epoch_length)
