"""The home's SQLite database."""
