"""The scheduler's part in an attempt: it starts it, watches it, takes in its events, and records its end."""
