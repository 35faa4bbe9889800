"""The home: its folders, its SQLite database, and all the SQL."""
