"""Connects the ranks of one trial: their addresses, their process groups, and what they agree on."""
