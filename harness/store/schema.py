"""The database's tables. A released migration never changes; a change is a new one at the end."""

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE experiments (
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
            ended_at TEXT
        )""",
        "CREATE INDEX experiments_by_state ON experiments (state)",
        "CREATE INDEX experiments_by_code ON experiments (code_path)",
        """CREATE TABLE trials (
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
            message TEXT
        )""",
        "CREATE INDEX trials_by_experiment ON trials (experiment_id)",
        """CREATE TABLE attempts (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            trial_id INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
            number INTEGER NOT NULL,
            is_running INTEGER NOT NULL,
            slot TEXT,
            storage TEXT NOT NULL,
            events_read INTEGER NOT NULL DEFAULT 0,
            outcome TEXT,
            message TEXT,
            UNIQUE (trial_id, number)
        )""",
        "CREATE INDEX running_attempts ON attempts (is_running) WHERE is_running = 1",
        """CREATE TABLE metrics (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            trial_id INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
            number INTEGER NOT NULL,
            kind TEXT NOT NULL,
            batches INTEGER NOT NULL,
            metrics TEXT NOT NULL,
            UNIQUE (trial_id, number)
        )""",
        "CREATE INDEX metrics_by_batch ON metrics (trial_id, kind, batches)",
        """CREATE TABLE checkpoints (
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
        )""",
        "CREATE INDEX checkpoints_by_trial ON checkpoints (trial_id, state)",
        "CREATE INDEX checkpoints_by_state ON checkpoints (state)",
    ),
    (
        "ALTER TABLE experiments ADD COLUMN served_at REAL NOT NULL DEFAULT 0",
        "ALTER TABLE trials ADD COLUMN number INTEGER NOT NULL DEFAULT 0",
        "CREATE UNIQUE INDEX trials_by_number ON trials (experiment_id, number)",
        "ALTER TABLE trials ADD COLUMN is_invalid INTEGER NOT NULL DEFAULT 0",
        "UPDATE trials SET is_invalid = 1 WHERE id IN (SELECT trial_id FROM attempts WHERE outcome = 'invalid')",
        "ALTER TABLE attempts ADD COLUMN asked_to_stop_at REAL",
        """CREATE TABLE rung_entries (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            trial_id INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
            rung INTEGER NOT NULL,
            batches INTEGER NOT NULL,
            score REAL,
            goes_on INTEGER,
            UNIQUE (trial_id, rung)
        )""",
        """CREATE TABLE uploads (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            uuid TEXT NOT NULL UNIQUE,
            attempt_id INTEGER NOT NULL REFERENCES attempts ON DELETE CASCADE
        )""",
        """CREATE TABLE remotes (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            experiment_id INTEGER NOT NULL REFERENCES experiments ON DELETE CASCADE,
            url TEXT NOT NULL UNIQUE,
            access TEXT NOT NULL
        )""",
    ),
    ("CREATE INDEX experiments_with_a_start ON experiments (id) WHERE start NOTNULL",),
    ("CREATE TABLE revision (number INTEGER NOT NULL)", "INSERT INTO revision VALUES (0)"),
)
