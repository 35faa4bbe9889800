"""Brings a worker's events into the store. Each batch commits with its file offset, so none counts twice."""

from harness.executors.registry import EXECUTORS
from harness.policy.retention import passed_over
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import (
    BY_SCRIPT,
    CheckpointDropped,
    CheckpointSaved,
    Ended,
    Event,
    MetricsReported,
    NondeterminismFound,
    Replanned,
    ResumeChecked,
    RungsReached,
    ScriptReported,
    Started,
    UploadBegun,
)
from harness.protocol.forks import ON_THE_TRUNK
from harness.records import AttemptRecord, CheckpointRecord, CheckpointState
from harness.scheduler.checkpoint_gc import apply_retention
from harness.store.database import timestamp
from harness.store.store import Store


def ingest(store: Store, attempt: AttemptRecord, folder: AttemptFolder, with_retention: bool = True) -> None:
    events, offset = folder.read_events(attempt.events_read)
    if offset == attempt.events_read:
        return
    has_saved = any(isinstance(event, CheckpointSaved) for event in events)
    if has_saved:
        deleted = EXECUTORS[attempt.executor].take_over_checkpoints(folder, offset)
        events += [CheckpointDropped(uuid, is_damaged=False) for uuid in deleted]
    with store.transaction():
        for event in events:
            _record(store, attempt, event)
            _note_position(store, attempt.trial_id, event)
        store.update(attempt, events_read=offset)
        if has_saved and with_retention:
            apply_retention(store, store.experiment_of(attempt.trial_id), [store.trial(attempt.trial_id)])


def _record(store: Store, attempt: AttemptRecord, event: Event) -> None:
    trial_id = attempt.trial_id
    match event:
        case Started():
            _supersede(store, trial_id, event)
        case MetricsReported():
            store.add_report(trial_id, event.number, event)
        case ScriptReported():
            store.add_script_report(trial_id, event)
        case UploadBegun():
            store.begin_upload(event.uuid, attempt)
        case CheckpointSaved():
            _add_checkpoint(store, attempt, event)
        case CheckpointDropped():
            _drop_checkpoint(store, trial_id, event)
        case RungsReached():
            _enter_rungs(store, trial_id, event)
        case _:
            _note_finding(store, attempt, event)


def _note_finding(store: Store, attempt: AttemptRecord, event: Event) -> None:
    """Record what an attempt says of itself."""
    match event:
        case ResumeChecked():
            store.update(attempt, resume=event.resume)
        case NondeterminismFound():
            store.update(attempt, nondeterminism=event.cause)
        case Ended():
            ended_at = timestamp(event.time)
            store.update(attempt, outcome=event.outcome, message=event.message, fault=event.fault, ended_at=ended_at)


def _note_position(store: Store, trial_id: int, event: Event) -> None:
    if isinstance(event, MetricsReported | ScriptReported) and event.group == "validation":
        store.attach_validation(trial_id, event.batches, store.validation_at(trial_id, event.batches))
    if isinstance(event, Replanned):
        store.update(store.trial(trial_id), total_batches=event.total_batches, epoch_length=event.epoch_length)
    if isinstance(event, MetricsReported | ScriptReported | CheckpointSaved):
        store.advance_trial(trial_id, event.batches)


def _supersede(store: Store, trial_id: int, start: Started) -> None:
    """Drop what earlier attempts reported past the point at which this one has started."""
    store.forget_reports(trial_id, start.reports)
    tried = {each.uuid: each for each in store.checkpoints(trial_id) if each.reason not in (BY_SCRIPT, ON_THE_TRUNK)}
    for uuid in passed_over(tried, start.checkpoint_uuid):
        store.update(tried[uuid], state=CheckpointState.DAMAGED)
    position = {"batches": start.batches, "total_batches": start.total_batches, "epoch_length": start.epoch_length}
    store.update(store.trial(trial_id), **position)


def _add_checkpoint(store: Store, attempt: AttemptRecord, event: CheckpointSaved) -> None:
    # One on a fork's trunk has its parent's result, which must not rank among the fork's.
    is_validated = event.takes_validation and event.reason != ON_THE_TRUNK
    store.insert(
        CheckpointRecord,
        uuid=event.uuid,
        trial_id=attempt.trial_id,
        state=CheckpointState.COMPLETED,
        batches=event.batches,
        storage=attempt.storage,
        size=event.size,
        reason=event.reason,
        # The checkpoint keeps a copy of the metrics, since `continue` drops a closing validation from the history.
        metrics=store.validation_at(attempt.trial_id, event.batches) if is_validated else None,
        created_at=timestamp(event.time),
    )
    store.forget_upload(event.uuid)


def _drop_checkpoint(store: Store, trial_id: int, event: CheckpointDropped) -> None:
    checkpoint = store.checkpoint_in_any_state(event.uuid)
    if checkpoint and checkpoint.trial_id == trial_id and checkpoint.state is not CheckpointState.DELETED:
        store.update(checkpoint, state=CheckpointState.DAMAGED if event.is_damaged else CheckpointState.DELETING)


def _enter_rungs(store: Store, trial_id: int, event: RungsReached) -> None:
    score = store.experiment_of(trial_id).config.searcher.score(event.metric)
    for rung in range(event.count):
        store.enter_rung(trial_id, rung, event.batches, float(score))
