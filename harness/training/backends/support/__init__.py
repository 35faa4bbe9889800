"""Mechanisms that several backends are built from."""
