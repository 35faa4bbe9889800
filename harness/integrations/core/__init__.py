"""Determined's Core API, on an attempt's folder. Outside an experiment it prints metrics and stores checkpoints."""
