"""Turns an experiment's YAML file into a typed `ExperimentConfig`, without importing torch."""
