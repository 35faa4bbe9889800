"""Turns a config and a code folder into an experiment."""
