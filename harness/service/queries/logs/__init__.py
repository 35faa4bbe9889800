"""Trials' logs: reading and following them, splitting them into lines, and the dashboard's pages of them."""
