"""The connection to the home's database, its transactions, and the conversion between rows and records."""

import contextlib
import dataclasses
import functools
import json
import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, TypeVar

from pydantic import TypeAdapter

from harness.config.experiment import ExperimentConfig
from harness.errors import HarnessError
from harness.protocol.faults import Fault, RestartState
from harness.protocol.forks import Fork
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.side_files.resumes import Resume
from harness.protocol.side_files.usage import Usage
from harness.records import ALL, Launch, Page, Record
from harness.store import network_fs, schema
from harness.store.home import Home
from harness.system.locks import holding

_Record = TypeVar("_Record", bound=Record)
_BUSY_SECONDS = 60


def timestamp(seconds: float | None = None) -> str:
    """Return that moment, or the present one, as the records keep it."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="seconds")


def placeholders(values: tuple[object, ...]) -> str:
    return ", ".join("?" * len(values))


@functools.lru_cache(maxsize=256)  # the scheduler reads the same rows many times a second
def _parse_config(text: str) -> ExperimentConfig:
    return ExperimentConfig.model_validate(json.loads(text))


_DECODERS: dict[str, Any] = {
    **dict.fromkeys(("config", "submitted_config"), _parse_config),
    **dict.fromkeys(("launch", "start", "hparams", "metrics", "access", "slots"), json.loads),
    **dict.fromkeys(("fault", "restart_state", "resume", "usage"), json.loads),
    "fork": functools.lru_cache(maxsize=256)(lambda text: Fork.model_validate(json.loads(text))),
}


def _encode(value: Any) -> Any:
    if isinstance(value, ExperimentConfig):
        value = value.as_dict()
    elif isinstance(value, InitialCheckpoint | Fork):
        value = value.model_dump()
    elif isinstance(value, Launch | Fault | RestartState | Resume | Usage):
        value = dataclasses.asdict(value)
    elif isinstance(value, str):
        return value.encode(errors="replace").decode()  # SQLite takes only valid UTF-8
    return json.dumps(value) if isinstance(value, dict | list) else value


def to_row(record: Record) -> dict[str, Any]:
    return {name: _encode(value) for name, value in vars(record).items()}


def from_row(kind: type[_Record], row: dict[str, Any]) -> _Record:
    decoded = {name: _DECODERS[name](row[name]) for name in row.keys() & _DECODERS.keys() if row[name] is not None}
    record: _Record = _parser(kind).validate_python(row | decoded)
    return record


_parser: Any = functools.cache(TypeAdapter)


class Database:
    def __init__(self, home: Home, read_only: bool = False) -> None:
        """Open the database. Unless it is `read_only`, also create or migrate it."""
        self.home, self.was_migrated = home, False
        network_fs.check_locks(home.root)
        uri = f"{home.database.as_uri()}?mode={'rw' if read_only else 'rwc'}"  # A reader must not create the file.
        self._connection = sqlite3.connect(uri, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)
        self._connection.row_factory = sqlite3.Row
        self._inode = home.database.stat().st_ino
        if read_only:
            self.execute("PRAGMA query_only = ON")
            self.check_is_still_there()
            return
        self.execute("PRAGMA foreign_keys = ON")
        self.execute("PRAGMA synchronous = FULL")  # Files are deleted after a commit, so it must be durable.
        self.execute("PRAGMA secure_delete = ON")  # Otherwise removed variables would stay in free pages.
        if self._version() != schema.VERSION:
            with holding(home.database.with_suffix(".lock")):  # switching to WAL does not wait for other connections
                self._migrate()
        if network_fs.is_shared(home.root):
            self._leave_wal()

    def _leave_wal(self) -> None:
        """Switch to a rollback journal, since a write-ahead log needs memory that two machines do not share."""
        network_fs.mark_as_shared(self.home.root)
        if self.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
            return
        try:
            self.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError:
            # Other connections block the switch. WAL is safe while all are on this machine, and a later call retries.
            if network_fs.is_on_a_network(self.home.root):
                raise HarnessError(
                    f"{self.home.database} is on a network's disk, and is open in a mode that is unsafe there. "
                    "Let the commands and experiments that use it end, or pause them, and try again."
                ) from None

    def _version(self) -> int:
        return int(self.execute("PRAGMA user_version").fetchone()[0])

    def _migrate(self) -> None:
        if self._version() not in (schema.VERSION, *schema.MIGRATIONS):
            raise self._wrong_version()
        if not network_fs.is_shared(self.home.root):
            self.execute("PRAGMA journal_mode = WAL")
        with self.transaction():
            self.was_migrated = 0 < self._version() < schema.VERSION
            while self._version() != schema.VERSION:
                schema.MIGRATIONS[self._version()](self._connection, self.home)
            if self.was_migrated:
                self._finish_migration()

    def _finish_migration(self) -> None:
        """Fill the tables that are worked out from the others."""

    def _wrong_version(self) -> HarnessError:
        version, known = self._version(), f"{schema.FIRST_VERSION} to {schema.VERSION}"
        fix = "Set HARNESS_HOME to another folder."
        if version > schema.VERSION:
            fix = "Upgrade trial-harness, or set HARNESS_HOME to another folder."
        elif version in schema.MIGRATIONS:
            fix = "Any command migrates it."
        return HarnessError(f"{self.home.database} has schema version {version}, and this release reads {known}. {fix}")

    def check_is_still_there(self) -> None:
        """Raise an error if the file was deleted, replaced, or migrated by a later release."""
        path = self.home.database
        if not (path.exists() and path.stat().st_ino == self._inode):
            raise HarnessError(f"The database {path} was deleted or replaced while in use. Any command rebuilds it.")
        if self._version() != schema.VERSION:
            raise self._wrong_version()

    def stamp(self) -> tuple[int, int]:
        """Return two counters, which change when another connection writes and when this one does."""
        return self.execute("PRAGMA data_version").fetchone()[0], self._connection.total_changes

    def close(self) -> None:
        self._connection.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Take the write lock at once, so that what the block reads stays true until it commits."""
        if self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Let all reads in the block see the same commit."""
        self.execute("BEGIN")
        with self._connection:
            yield

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the block's writes if it raises, and keep the rest of the transaction."""
        self.execute("SAVEPOINT block")
        try:
            yield
        except Exception:
            self.execute("ROLLBACK TO block")
            raise
        finally:
            self.execute("RELEASE block")

    def execute(self, sql: str, *arguments: Any) -> sqlite3.Cursor:
        return self._connection.execute(sql, [_encode(argument) for argument in arguments])

    def insert(self, kind: type[Record], /, **values: Any) -> int:
        sql = f"INSERT INTO {kind.table} ({', '.join(values)}) VALUES ({placeholders(tuple(values))})"
        return int(self.execute(sql, *values.values()).lastrowid or 0)

    def update(self, record: Record, **values: Any) -> None:
        assignments = ", ".join(f"{column} = ?" for column in values)
        self.execute(f"UPDATE {record.table} SET {assignments} WHERE id = ?", *values.values(), record.id)

    def select(self, kind: type[_Record], clauses: str, *arguments: Any, page: Page = ALL) -> list[_Record]:
        """Return the records that the clauses after `FROM table` choose."""
        sql = f"SELECT {kind.table}.* FROM {kind.table} {clauses} LIMIT ? OFFSET ?"
        rows = self.execute(sql, *arguments, *page.in_sql).fetchall()
        return [from_row(kind, dict(row)) for row in rows]

    def find(self, kind: type[_Record], clauses: str, *arguments: Any) -> _Record | None:
        return next(iter(self.select(kind, clauses, *arguments, page=Page(limit=1))), None)
