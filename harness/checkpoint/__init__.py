"""Saved state: how it is encoded, written, read back and matched to live objects."""
