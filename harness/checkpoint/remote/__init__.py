"""Checkpoints on an object store. A trial saves to its own disk, and a short-lived process moves the files."""
