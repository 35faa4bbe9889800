"""Runs attempts as Slurm jobs.

Where the scheduler runs: `executor`, `cluster` and `submitting`. In a job: `job`, `step`, `ledger` and `lease`.
In a user's own job: `allocation` and `tenant`. All reach Slurm through `commands`.
"""
