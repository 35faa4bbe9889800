"""Writes encoded state to a committed folder, on one rank or many, while training goes on."""
