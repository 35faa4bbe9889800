"""Chooses the checkpoint that an attempt starts from, and restores it on this number of ranks."""
