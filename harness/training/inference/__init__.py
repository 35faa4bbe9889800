"""Rebuilds a trial from its checkpoint, outside any experiment."""
