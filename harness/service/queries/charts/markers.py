"""What happened to a trial along its curves: pauses, crashes, resumes and checkpoints."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from typing_extensions import TypedDict

from harness.protocol.events import FAILURES
from harness.records import AttemptRecord, ExperimentRecord, Page, State, TrialRecord
from harness.service.queries.charts.curves import epoch_at, start_of
from harness.service.queries.views import Listing
from harness.store.store import Store

MarkerKind = Literal["fork", "checkpoint", "pause", "stop", "crash", "resume", "inexact_resume"]
_Event = tuple[MarkerKind, int, str | None, str]  # its kind, batch, time and text


class Marker(TypedDict):
    kind: MarkerKind
    batches: int
    epochs: float | None
    time: str | None
    seconds: float | None  # on the axis of wall time
    text: str


def markers(store: Store, trial_id: int, page: Page) -> Listing[Marker]:
    """Return the markers, newest first. Only the checkpoints that are kept have one."""
    trial, experiment = store.trial(trial_id), store.experiment_of(trial_id)
    events = list(_events_of(store, experiment, trial))
    events.sort(key=lambda event: event[2] or "")  # Times are in whole seconds, and equal ones keep their order.
    start = start_of(store, trial_id)
    items = [
        Marker(
            kind=kind,
            batches=batches,
            epochs=epoch_at(store, trial, batches),
            time=time,
            seconds=max(datetime.fromisoformat(time).timestamp() - start, 0) if time else None,
            text=experiment.secrets.hide_in_output(text),
        )
        for kind, batches, time, text in page.of(events[::-1])
    ]
    return Listing(items=items, total=len(events))


def _events_of(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> Iterator[_Event]:
    if experiment.fork is not None:
        yield "fork", experiment.fork.at_batch, trial.created_at, f"Forked from trial {experiment.fork.trial_id}"
    saved, attempts = store.checkpoints(trial.id), store.attempts(trial.id)
    for attempt in attempts:
        if resume := attempt.resume:
            text = f"Attempt {attempt.number} {resume}"
            yield "inexact_resume" if resume.cause else "resume", resume.batches, attempt.started_at, text
        while saved and (attempt is attempts[-1] or saved[-1].created_at <= (attempt.ended_at or "")):
            checkpoint = saved.pop()
            yield "checkpoint", checkpoint.batches, checkpoint.created_at, f"Checkpoint {checkpoint.uuid}"
        if not attempt.is_running and attempt.outcome not in ("completed", "invalid"):
            ending = _ending_of(store, attempt, is_for_good=attempt is attempts[-1] and trial.state is State.CANCELED)
            if ending[:2] != ("pause", trial.forked_at):  # A fork pauses by itself at the end of its trunk.
                yield ending


def _ending_of(store: Store, attempt: AttemptRecord, is_for_good: bool) -> _Event:
    batches = store.folder_of(attempt).read_progress() or (attempt.resume.batches if attempt.resume else 0)
    if attempt.fault and attempt.fault.batch is not None:
        batches = attempt.fault.batch
    cause = (attempt.message or "").partition("\n")[0]
    if attempt.outcome in FAILURES:
        return "crash", batches, attempt.ended_at, f"Attempt {attempt.number} failed. {cause}".strip()
    if is_for_good or attempt.outcome is None:
        return "stop", batches, attempt.ended_at, f"Attempt {attempt.number} was stopped. {cause}".strip()
    return "pause", batches, attempt.ended_at, f"Attempt {attempt.number} paused. {cause}".strip()
