"""The connection, its transactions, and the conversion between rows and records."""

import contextlib
import dataclasses
import functools
import json
import sqlite3
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from harness.config.experiment import ExperimentConfig
from harness.errors import HarnessError
from harness.locks import holding
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import CheckpointRecord, CheckpointState, Record, State
from harness.service.submit.environment import Launch
from harness.store import network_fs
from harness.store.schema import MIGRATIONS

_Record = TypeVar("_Record", bound=Record)
_BUSY_SECONDS = 60


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@functools.lru_cache(maxsize=256)  # the scheduler reads the same rows many times a second
def _parse_config(text: str) -> ExperimentConfig:
    return ExperimentConfig.model_validate(json.loads(text))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "config": _parse_config,
    "submitted_config": _parse_config,
    "launch": lambda text: Launch(**json.loads(text)),
    "start": InitialCheckpoint.model_validate_json,
    "hparams": json.loads,
    "metrics": json.loads,
    "in_foreground": bool,
    "is_running": bool,
    "is_invalid": bool,
    "goes_on": bool,
    "access": json.loads,
    "state": State,
}
_CHECKPOINT_PARSERS = _PARSERS | {"state": CheckpointState}


def _stored(value: Any) -> Any:
    if isinstance(value, ExperimentConfig):
        value = value.as_dict()
    elif isinstance(value, InitialCheckpoint):
        value = value.model_dump()
    elif isinstance(value, Launch):
        value = dataclasses.asdict(value)
    elif isinstance(value, str):
        return value.encode(errors="replace").decode()  # SQLite takes only valid UTF-8
    return json.dumps(value) if isinstance(value, dict) else value


def to_row(record: Record) -> dict[str, Any]:
    return {field.name: _stored(getattr(record, field.name)) for field in dataclasses.fields(record)}


def from_row(kind: type[_Record], row: dict[str, Any]) -> _Record:
    parsers = _CHECKPOINT_PARSERS if kind is CheckpointRecord else _PARSERS
    values: dict[str, Any] = {k: parsers[k](v) if k in parsers and v is not None else v for k, v in row.items()}
    return kind(**values)


class Database:
    def __init__(self, path: Path) -> None:
        network_fs.check_locks(path.parent)
        self._connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        self._connection.row_factory = sqlite3.Row
        self._connection.execute("PRAGMA foreign_keys = ON")
        self._connection.execute("PRAGMA synchronous = FULL")  # files are deleted on the word of a commit
        self._connection.execute("PRAGMA secure_delete = ON")  # or forgotten variables would stay in free pages
        self._path, self._inode = path, path.stat().st_ino
        if self._version() != len(MIGRATIONS):
            with holding(path.with_suffix(".lock")):  # switching to WAL does not wait for other connections
                self._migrate(path)
        if network_fs.is_shared(path.parent):
            self._leave_wal(path)

    def _leave_wal(self, path: Path) -> None:
        """A write-ahead log's index is shared memory, which two machines do not share. A journal needs only locks."""
        network_fs.mark_as_shared(path.parent)
        if self._connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
            return
        try:
            self._connection.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError:
            # Others have it open. Here that is safe for as long as they are on this machine, and a later call switches.
            if network_fs.is_on_a_network(path.parent):
                raise HarnessError(
                    f"{path} is on a network's disk, and is open in a mode that is unsafe there. "
                    "Let the commands and experiments that use it end, or pause them, and try again."
                ) from None

    def _version(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    def _migrate(self, path: Path) -> None:
        if self._version() > len(MIGRATIONS):
            raise HarnessError(
                f"{path} has schema version {self._version()}, and this release reads up to {len(MIGRATIONS)}. "
                "Upgrade trial-harness, or set HARNESS_HOME to another folder."
            )
        if not network_fs.is_shared(path.parent):
            self._connection.execute("PRAGMA journal_mode = WAL")
        with self.transaction():
            for migration in MIGRATIONS[self._version() :]:
                for statement in migration:
                    self._connection.execute(statement)
            self._connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def check_is_still_there(self) -> None:
        """Raise an error if the file was deleted or replaced, since this connection would go on with the old one."""
        with contextlib.suppress(FileNotFoundError):
            if self._path.stat().st_ino == self._inode:
                return
        raise HarnessError(f"The database {self._path} was deleted or replaced while in use. Any command rebuilds it.")

    def stamp(self) -> tuple[int, int]:
        """Changes whenever any connection has written."""
        return self._connection.execute("PRAGMA data_version").fetchone()[0], self._connection.total_changes

    def close(self) -> None:
        self._connection.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Takes the write lock at once, so what the block reads stays true until it commits."""
        if self._connection.in_transaction:
            yield
            return
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def execute(self, sql: str, *arguments: Any) -> sqlite3.Cursor:
        return self._connection.execute(sql, [_stored(argument) for argument in arguments])

    def insert(self, kind: type[Record], /, **values: Any) -> int:
        marks = ", ".join("?" * len(values))
        cursor = self.execute(f"INSERT INTO {kind.table} ({', '.join(values)}) VALUES ({marks})", *values.values())
        return int(cursor.lastrowid or 0)

    def update(self, record: Record, **values: Any) -> None:
        assignments = ", ".join(f"{column} = ?" for column in values)
        self.execute(f"UPDATE {record.table} SET {assignments} WHERE id = ?", *values.values(), record.id)

    def select(self, kind: type[_Record], sql: str, *arguments: Any) -> list[_Record]:
        return [from_row(kind, dict(row)) for row in self.execute(sql, *arguments).fetchall()]
