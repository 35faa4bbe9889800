"""Reads a trial's loaders so that a resume continues at exactly the next batch."""
