"""Turns the answers of the service into tables, logs and live displays."""
