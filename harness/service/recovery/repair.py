"""Puts a home right after its database was lost or replaced, or after it was moved or copied."""

import os
import time
from collections.abc import Callable

from harness.errors import HarnessError
from harness.service.recovery import moved_home
from harness.service.recovery.identity import is_where_it_was
from harness.service.recovery.rebuild import rebuild
from harness.store.store import Store
from harness.system.locks import holder_of, holding, is_held, try_lock
from harness.text import abbreviate

_SECONDS_FOR_THE_SCHEDULER = 10


def repair(store: Store, say: Callable[[str], object]) -> None:
    home = store.home
    with holding(home.submission_lock):
        is_behind = store.is_behind_its_folders()
        # Release 0.1.0 noted no revisions, so its database is compared with the folders once.
        is_unchecked = not home.identity_file.exists()
        if is_behind or (is_unchecked and not is_held(home.scheduler_lock)):
            _rebuild_without_a_scheduler(store, say)
        if not is_where_it_was(home):
            moved_home.settle(store, say)


def _rebuild_without_a_scheduler(store: Store, say: Callable[[str], object]) -> None:
    home, deadline = store.home, time.monotonic() + _SECONDS_FOR_THE_SCHEDULER
    while (lock := try_lock(home.scheduler_lock)) is None:  # A scheduler exits once its database is replaced.
        if time.monotonic() > deadline:
            raise HarnessError(
                f"{home.database} is older than the home's folders, and a scheduler is still at work on it. "
                f"End process {holder_of(home.scheduler_lock)}, which leaves the trials running, and try again."
            )
        time.sleep(0.05)
    try:
        restored, unreadable = rebuild(store)
    finally:
        os.close(lock)
    if restored:
        numbers = abbreviate(list(map(str, restored)), most=10)
        say(
            f"The database {home.database} was lost or out of date. It has been rebuilt from the home's folders, "
            f"with all their checkpoints, for experiment{'s' * (len(restored) > 1)} {numbers}. "
            "`harness experiment list` shows which are paused."
        )
    for folder, cause in unreadable.items():
        say(f"The database does not know {folder}, which is left alone: {cause}")
