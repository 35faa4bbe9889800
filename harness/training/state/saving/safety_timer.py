"""When the next safety checkpoint is due. `docs/reference/checkpoints.md` states the rule for users."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.protocol.spec import AttemptSpec

_TRAIN_TO_SAVE_RATIO = 100  # so that safety checkpoints take under 1% of the time
_RATIO_AFTER_A_FAILURE = 10
_SLOWDOWN_WHILE_WRITING = 0.1
_SHARE_OF_THE_FIRST_COST = 0.1  # The rest may be imports and fresh memory, which the second save will tell.
_SECONDS_AT_A_QUICK_PACE = 3600
_MOST_CHECKPOINTS_AT_A_QUICK_PACE = 50


class Limit(NamedTuple):
    """How often checkpoints may come, however little they cost the training."""

    seconds: float
    bytes_per_second: float = math.inf


QUICK = Limit(2, 16e6)
LASTING = Limit(10, 2e6)  # That is 170 GB a day, which a 1 TB SSD rated for 600 TB takes for nine years.
SLOW = Limit(120)


def automatic_period(cost: float, size: int, limit: Limit) -> float:
    """Return the seconds between checkpoints of that size, each of which takes `cost` seconds from training."""
    spares_the_disk = min(size / limit.bytes_per_second, SLOW.seconds)
    return max(cost * _TRAIN_TO_SAVE_RATIO, limit.seconds, spares_the_disk)


def has_a_backlog(storage: Path) -> bool:
    """Return whether a trial's checkpoints pile up, as they do while no scheduler runs to delete them."""
    with contextlib.suppress(OSError):
        return sum(1 for _ in storage.iterdir()) > _MOST_CHECKPOINTS_AT_A_QUICK_PACE
    return False


class SafetyTimer:
    def __init__(self, spec: AttemptSpec, calls_hooks: bool) -> None:
        """`calls_hooks` says whether a save calls code of the user's, which may upload, evaluate or send a message."""
        self._spec = spec
        # An object store bills its requests. Outside an experiment, the user has to pick a checkpoint by hand.
        self._is_slow = calls_hooks or spec.upload_to is not None or not spec.trial_id
        self._began_at = self._saved_at = time.monotonic()
        self._seconds_stopped, self._saves = 0.0, 0
        self.size = 0  # of the last checkpoint, or before the first an estimate
        self.has_a_backlog = False  # what `has_a_backlog` said of the storage after the last save

    def seconds_until_due(self, seconds_writing: float = 0) -> float:
        """Return the time left, given how long the last save went on in the background."""
        cost = self._seconds_stopped + _SLOWDOWN_WHILE_WRITING * seconds_writing
        usual_cost = cost * _SHARE_OF_THE_FIRST_COST if self._saves == 1 else cost
        period = self._spec.config.runtime.safety_checkpoint_seconds or automatic_period(
            usual_cost, self.size, self._limit()
        )
        state = self._spec.restart_state
        if state.failures or state.outages:
            # What ended the last attempt may come again soon. So the period starts short, and doubles with each save.
            period = min(period, max(self._saved_at - self._began_at, cost * _RATIO_AFTER_A_FAILURE, 1))
        return self._saved_at + self._seconds_stopped + period - time.monotonic()

    def _limit(self) -> Limit:
        if self._is_slow or self.has_a_backlog:
            return SLOW
        # A search may go on for days, although each of its trials is short.
        lasts = self._spec.config.searcher.is_a_search or self._saved_at - self._began_at > _SECONDS_AT_A_QUICK_PACE
        return LASTING if lasts else QUICK

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Wrap the part of a save for which training stops."""
        self._saved_at = began = time.monotonic()
        yield
        self._seconds_stopped, self._saves = time.monotonic() - began, self._saves + 1

    def hasten(self) -> None:
        self._saved_at = -math.inf
