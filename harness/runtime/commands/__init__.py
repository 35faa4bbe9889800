"""Entrypoints that are commands: running one, launching its ranks, and telling how it ended."""
