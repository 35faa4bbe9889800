"""Overviews of one thing, whose cost does not grow with its trials or reports."""
