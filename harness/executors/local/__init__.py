"""Runs attempts as processes on this machine, forked from a warm process that has already imported torch."""
