"""How long a save waits out an outage of its storage, be that a disk or an object store."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from harness.checkpoint.errors import StorageOutage
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.ranks import Ranks

_log = logging.getLogger("harness")
_SECONDS_FOR_A_PASSING_SAVE = 60  # the next save waits for this one, and will make up for it
_LONGEST_PAUSE_SECONDS = 5


def patience_for(spec: AttemptSpec, is_needed: bool) -> float:
    seconds = spec.config.checkpoint_storage.retry_seconds
    return seconds if is_needed else min(seconds, _SECONDS_FOR_A_PASSING_SAVE)


def show_outage(cause: str | None) -> None:
    """Tell the scheduler what this attempt waits for, or with None that the storage is back."""
    if folder := AttemptFolder.of_this_process():
        folder.note_outage(cause)


def write_patiently(write: Callable[[], Path], seconds: float, ranks: Ranks, on_wait: Callable[[], None]) -> Path:
    """Call `write` until it succeeds. A new try begins only within that long of the first. This is a collective."""
    deadline, pause = None, 0.25
    while True:
        try:
            folder = write()
        except StorageOutage as error:
            if deadline is None:
                deadline = time.monotonic() + seconds
                _log.warning("%s Waiting for up to %g seconds.", error, seconds)
                show_outage(str(error))
            if any(ranks.allgather(time.monotonic() + pause > deadline)):
                raise
        else:
            if deadline is not None:
                _log.info("The storage is back.")
            show_outage(None)
            return folder
        on_wait()
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
