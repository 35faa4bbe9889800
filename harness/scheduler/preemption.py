"""Which running trials would lose their work in a pause, and so are not paused for other experiments."""

from harness.protocol.attempt_folder import Mark
from harness.records import AttemptRecord
from harness.store.store import Store

SECONDS_BETWEEN_LOOKS = 1  # A script shows that it can save by a file, which wakes no scheduler.


def would_lose_its_work(store: Store, attempt: AttemptRecord) -> bool:
    """Return whether it is a script that has never saved, and would not save on a pause as far as anyone knows."""
    if not store.experiment_of(attempt.trial_id).config.entry.is_a_command:
        return False
    return not (store.checkpoints(attempt.trial_id) or store.folder_of(attempt).was_done(Mark.STOPS_ITSELF))


def is_protected(store: Store, attempt: AttemptRecord) -> bool:
    preemptible = store.experiment_of(attempt.trial_id).config.resources.preemptible
    return would_lose_its_work(store, attempt) if preemptible is None else not preemptible
