"""Runs attempts as Slurm jobs. No other folder knows Slurm's rules.

On the login node, `executor` follows the jobs, through `cluster` and `sbatch`. Inside a job, `job` makes one attempt
after another, each as a `step` of `task`s; `job.state` and `job.time_limit` tell it what to do next. Inside a job of
the user's own, `harness run` uses `allocation` and `in_allocation`. All call Slurm's programs through `commands`.
"""
