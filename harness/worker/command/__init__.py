"""Runs an entrypoint that is a command: starts it, pauses it with signals, and tells how it ended."""
