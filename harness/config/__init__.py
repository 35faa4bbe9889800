"""From an experiment's YAML file to a typed `ExperimentConfig`. Imports no torch."""
