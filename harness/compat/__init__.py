"""Determined's names, mapped onto ours. Trials have this folder on their path, so it holds nothing else."""
