"""A caller's connection to the home."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from harness.errors import HarnessError
from harness.records import BUSY, State
from harness.scheduler.daemon import Daemon
from harness.service.recovery.check_home import check_home
from harness.store.home import Home
from harness.store.store import Store
from harness.system.disks import manage_reserve, outage_of

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_log = logging.getLogger("harness")
_POLL_SECONDS = 0.1


class Reader:
    """Runs queries. SQLite refuses any write through it."""

    def __init__(self, home: Home) -> None:
        self._read_only = Store(home, read_only=True)

    def query(
        self,
        query: Callable[Concatenate[Store, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        return query(self._read_only, *args, **kwargs)

    def close(self) -> None:
        self._read_only.close()


class Connection(Reader):
    """Runs queries and commands. Opening one migrates the database, and rebuilds it if it is behind the folders."""

    def __init__(self, say: Callable[[str], object] = _log.warning) -> None:
        self._store = checked_store(say)
        self._daemon = Daemon(self._store)
        super().__init__(self._store.home)

    def command(
        self,
        command: Callable[Concatenate[Store, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Run the command, and start a scheduler if that leaves it work."""
        manage_reserve(self._store.home.reserve)
        with _naming_an_outage(self._store.home):
            result = command(self._store, *args, **kwargs)
        self._daemon.ensure_running()
        return result

    def wake_scheduler(self) -> None:
        """Start a scheduler if there is work and none is running, as after a reboot."""
        self._daemon.ensure_running()
        self._daemon.wait_until_caught_up()

    def while_busy(self, experiment_id: int) -> Iterator[State]:
        """Keep a scheduler running, and yield the experiment's state at each poll, until it is no longer busy."""
        while (state := self._store.experiment(experiment_id).state) in BUSY:
            self._store.check_is_still_there()
            self._daemon.ensure_running()
            yield state
            time.sleep(_POLL_SECONDS)
        self._daemon.wait_until_gone_if_idle()
        yield state

    def wait(self, experiment_id: int, seconds: float = float("inf")) -> State:
        deadline = time.monotonic() + seconds
        for state in self.while_busy(experiment_id):
            if time.monotonic() > deadline:
                return state
        return state

    def close(self) -> None:
        """Close the writer last, which moves SQLite's log into `harness.db`."""
        super().close()
        self._store.close()


@contextlib.contextmanager
def _naming_an_outage(home: Home) -> Iterator[None]:
    """SQLite's own words for a full or read-only disk suggest a damaged file."""
    try:
        yield
    except sqlite3.OperationalError:
        if cause := outage_of(home.root):
            raise HarnessError(cause) from None
        raise


def checked_store(say: Callable[[str], object] = _log.warning) -> Store:
    home = Home.open()
    manage_reserve(home.reserve)
    with _naming_an_outage(home):
        store = Store(home)
    try:
        check_home(store, say)
    except BaseException:
        store.close()
        raise
    return store


@contextlib.contextmanager
def connected(say: Callable[[str], object] = _log.warning) -> Iterator[Connection]:
    """Connect, and wake the scheduler, so that any use of a home gets its experiments moving again."""
    with contextlib.closing(Connection(say)) as connection:
        connection.wake_scheduler()
        yield connection


def make_readable(say: Callable[[str], object]) -> None:
    """Create, migrate or rebuild the database. Start a scheduler only in place of one that a migration has ended."""
    with contextlib.closing(checked_store(say)) as store:
        if store.was_migrated:
            Daemon(store).ensure_running()


def look(
    function: Callable[Concatenate[Store, _Arguments], _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Run one query on a reader of its own, which changes nothing and starts no scheduler."""
    with contextlib.closing(Reader(Home.located())) as reader:
        return reader.query(function, *args, **kwargs)


def query(
    function: Callable[Concatenate[Store, _Arguments], _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Run one query on a connection of its own, so that any thread of a client may call this."""
    with connected() as connection:
        return connection.query(function, *args, **kwargs)


def command(
    function: Callable[Concatenate[Store, _Arguments], _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Run one command on a connection of its own."""
    with connected() as connection:
        return connection.command(function, *args, **kwargs)
