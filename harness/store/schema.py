"""The database's tables. A released migration never changes, so a change is a new one at the end."""

import contextlib
import json
import sqlite3
from pathlib import Path

from harness.store.home import Home
from harness.system.disks import make_marked_folder

FIRST_VERSION = 3  # of the first release
VERSION = 4

_VERSION_3 = """
CREATE TABLE experiments (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    state TEXT NOT NULL,
    in_foreground INTEGER NOT NULL,
    config TEXT NOT NULL,
    submitted_config TEXT NOT NULL,
    config_path TEXT NOT NULL,
    code_path TEXT NOT NULL,
    source_digest TEXT NOT NULL,
    storage TEXT,
    start TEXT,
    launch TEXT NOT NULL,
    created_at TEXT NOT NULL,
    ended_at TEXT,
    served_at REAL NOT NULL DEFAULT 0
);
CREATE INDEX experiments_by_state ON experiments (state);
CREATE INDEX experiments_by_code ON experiments (code_path);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    experiment_id INTEGER NOT NULL REFERENCES experiments ON DELETE CASCADE,
    state TEXT NOT NULL,
    seed INTEGER NOT NULL,
    hparams TEXT NOT NULL,
    threads INTEGER,
    restarts INTEGER NOT NULL DEFAULT 0,
    batches INTEGER NOT NULL DEFAULT 0,
    total_batches INTEGER,
    epoch_length INTEGER,
    message TEXT,
    number INTEGER NOT NULL DEFAULT 0,
    is_invalid INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX trials_by_experiment ON trials (experiment_id);
CREATE TABLE attempts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    trial_id INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    number INTEGER NOT NULL,
    is_running INTEGER NOT NULL,
    slot TEXT,
    storage TEXT NOT NULL,
    events_read INTEGER NOT NULL DEFAULT 0,
    outcome TEXT,
    message TEXT,
    asked_to_stop_at REAL,
    UNIQUE (trial_id, number)
);
CREATE INDEX running_attempts ON attempts (is_running) WHERE is_running = 1;
CREATE TABLE metrics (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    trial_id INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    number INTEGER NOT NULL,
    kind TEXT NOT NULL,
    batches INTEGER NOT NULL,
    metrics TEXT NOT NULL,
    UNIQUE (trial_id, number)
);
CREATE INDEX metrics_by_batch ON metrics (trial_id, kind, batches);
CREATE TABLE checkpoints (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    uuid TEXT NOT NULL UNIQUE,
    trial_id INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    state TEXT NOT NULL,
    batches INTEGER NOT NULL,
    storage TEXT NOT NULL,
    size INTEGER NOT NULL,
    reason TEXT NOT NULL,
    metrics TEXT,
    created_at TEXT NOT NULL
);
CREATE INDEX checkpoints_by_trial ON checkpoints (trial_id, state);
CREATE INDEX checkpoints_by_state ON checkpoints (state);
CREATE UNIQUE INDEX trials_by_number ON trials (experiment_id, number);
CREATE TABLE rung_entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    trial_id INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    rung INTEGER NOT NULL,
    batches INTEGER NOT NULL,
    score REAL,
    goes_on INTEGER,
    UNIQUE (trial_id, rung)
);
CREATE TABLE uploads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    uuid TEXT NOT NULL UNIQUE,
    attempt_id INTEGER NOT NULL REFERENCES attempts ON DELETE CASCADE
);
CREATE TABLE remotes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    experiment_id INTEGER NOT NULL REFERENCES experiments ON DELETE CASCADE,
    url TEXT NOT NULL UNIQUE,
    access TEXT NOT NULL
);
CREATE INDEX experiments_with_a_start ON experiments (id) WHERE start NOTNULL;
PRAGMA user_version = 3
"""

_VERSION_4 = """
CREATE TABLE revision (number INTEGER NOT NULL);
INSERT INTO revision VALUES (0);
ALTER TABLE experiments ADD COLUMN is_archived INTEGER NOT NULL DEFAULT 0;
ALTER TABLE experiments ADD COLUMN code_version INTEGER NOT NULL DEFAULT 1;
ALTER TABLE experiments ADD COLUMN waiting_for TEXT;
ALTER TABLE trials ADD COLUMN restart_state TEXT NOT NULL DEFAULT '{}';
ALTER TABLE trials ADD COLUMN restart_at REAL NOT NULL DEFAULT 0;
ALTER TABLE trials ADD COLUMN has_diverged INTEGER NOT NULL DEFAULT 0;
ALTER TABLE trials ADD COLUMN parent_id INTEGER REFERENCES trials ON DELETE SET NULL;
ALTER TABLE trials ADD COLUMN created_at TEXT;
ALTER TABLE trials ADD COLUMN ended_at TEXT;
CREATE INDEX trials_by_parent ON trials (parent_id);
ALTER TABLE attempts ADD COLUMN executor TEXT NOT NULL DEFAULT 'local';
ALTER TABLE attempts RENAME COLUMN slot TO slots;
UPDATE attempts SET slots = coalesce('["' || replace(slots, ',', '","') || '"]', '[]');
ALTER TABLE attempts ADD COLUMN started_at TEXT;
ALTER TABLE attempts ADD COLUMN ended_at TEXT;
ALTER TABLE attempts ADD COLUMN fault TEXT;
ALTER TABLE attempts ADD COLUMN code_version INTEGER NOT NULL DEFAULT 1;
ALTER TABLE attempts ADD COLUMN resume TEXT;
ALTER TABLE attempts ADD COLUMN nondeterminism TEXT;
ALTER TABLE attempts ADD COLUMN usage TEXT;
ALTER TABLE experiments ADD COLUMN fork TEXT;
ALTER TABLE trials ADD COLUMN forked_at INTEGER;
ALTER TABLE metrics ADD COLUMN reported_at REAL;
CREATE INDEX trials_without_a_result ON trials (experiment_id, id) WHERE state != 'COMPLETED' OR is_invalid;
CREATE TABLE standings (
    trial_id INTEGER PRIMARY KEY REFERENCES trials ON DELETE CASCADE,
    experiment_id INTEGER NOT NULL,
    best TEXT,
    standing INTEGER,
    score REAL,
    mean REAL
);
CREATE INDEX samples_best_first ON standings (experiment_id, standing, score) WHERE standing NOTNULL;
CREATE TABLE metric_spans (
    trial_id INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    kind TEXT NOT NULL,
    level INTEGER NOT NULL,
    first_batch INTEGER NOT NULL,
    last_batch INTEGER NOT NULL,
    span TEXT NOT NULL,
    UNIQUE (trial_id, kind, level, last_batch)
);
PRAGMA user_version = 4
"""


def _run(connection: sqlite3.Connection, script: str) -> None:
    for statement in script.split(";"):  # `executescript` would commit the transaction
        connection.execute(statement)


def _create(connection: sqlite3.Connection, home: Home) -> None:
    _run(connection, _VERSION_3)


def _migrate_to_4(connection: sqlite3.Connection, home: Home) -> None:
    """Add times, parents and executors, and move version 3's marker files and comma-joined slots into columns."""
    _run(connection, _VERSION_4)
    for experiment_id, launch, start in connection.execute("SELECT id, launch, start FROM experiments").fetchall():
        fields = json.loads(launch)
        fields["executor"] = "slurm" if fields.pop("is_on_slurm", False) else "local"
        values = json.dumps(fields), (home.experiment(experiment_id) / "archived").exists(), experiment_id
        connection.execute("UPDATE experiments SET launch = ?, is_archived = ? WHERE id = ?", values)
        if start is not None:
            sql = "UPDATE trials SET parent_id = (SELECT trial_id FROM checkpoints WHERE uuid = ?)"
            connection.execute(f"{sql} WHERE experiment_id = ?", (Path(json.loads(start)["path"]).name, experiment_id))
    sql = "SELECT a.id, experiment_id, trial_id, a.number FROM attempts a JOIN trials t ON t.id = trial_id"
    for attempt_id, *numbers in connection.execute(sql).fetchall():
        if (home.attempt(*numbers).path / "job").exists():
            connection.execute("UPDATE attempts SET executor = 'slurm' WHERE id = ?", (attempt_id,))
    # Version 3 made an experiment's folder in the storage at its first attempt. Now a missing one counts as an outage.
    sql = """SELECT storage FROM experiments WHERE ended_at ISNULL AND storage NOT LIKE '%://%'
        AND storage || '/trial-' NOT IN (SELECT rtrim(storage, '0123456789') FROM attempts)"""
    for (folder,) in connection.execute(sql).fetchall():
        with contextlib.suppress(OSError):
            make_marked_folder(Path(folder))


# Each migration takes a database from the version in its key to a later one. Version 0 is an empty database.
MIGRATIONS = {0: _create, 3: _migrate_to_4}
