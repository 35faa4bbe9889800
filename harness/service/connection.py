"""A command's or a client's link to the home."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from harness.records import BUSY, ExperimentRecord
from harness.scheduler.daemon import Daemon
from harness.service.recovery.check_home import check_home
from harness.store.home import Home
from harness.store.store import Store

_log = logging.getLogger("harness")
_POLL_SECONDS = 0.1


def checked_store(say: Callable[[str], object] = _log.warning) -> Store:
    """Open the home's store, and first rebuild it if it is behind the home's folders."""
    store = Store(Home.open())
    try:
        check_home(store, say)
    except BaseException:
        store.close()
        raise
    return store


class Connection:
    def __init__(self, say: Callable[[str], object] = _log.warning) -> None:
        self.store = checked_store(say)
        self.scheduler = Daemon(self.store)
        self.scheduler.ensure_running()  # after a reboot, any command gets things moving again
        self.scheduler.wait_until_caught_up()

    def while_busy(self, experiment_id: int) -> Iterator[ExperimentRecord]:
        """The experiment, again and again, ending with its first resting state."""
        while (experiment := self.store.experiment(experiment_id)).state in BUSY:
            self.store.check_is_still_there()
            self.scheduler.ensure_running()
            yield experiment
            time.sleep(_POLL_SECONDS)
        self.scheduler.wait_until_gone_if_idle()
        yield experiment

    def wait(self, experiment_id: int, seconds: float = float("inf")) -> ExperimentRecord:
        deadline = time.monotonic() + seconds
        for experiment in self.while_busy(experiment_id):
            if time.monotonic() > deadline:
                return experiment
        return experiment


@contextlib.contextmanager
def connected() -> Iterator[Connection]:
    """One for each call of a client, so that any thread may make it."""
    connection = Connection()
    with contextlib.closing(connection.store):
        yield connection
        connection.scheduler.ensure_running()
