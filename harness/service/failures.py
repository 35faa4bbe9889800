"""Words the failures that any query or command may meet, for every face."""

import sqlite3

from harness.errors import HarnessError, cause_of

EXPECTED = HarnessError, sqlite3.Error, OSError


def message_of(error: Exception) -> str:
    if isinstance(error, sqlite3.Error):
        fix = "Check its disk. If the file is damaged, move it away, and the next command rebuilds it."
        return f"The home's harness.db cannot be used: {error}. {fix}"
    if isinstance(error, OSError):
        return f"{error.filename}: {cause_of(error)}." if error.filename else f"{cause_of(error)}."
    return str(error)
