"""Reads and writes YAML 1.2 with PyYAML, which by itself follows version 1.1."""
