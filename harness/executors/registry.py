"""The executors, by the names that launches and attempts record."""

from collections.abc import Callable

from harness.executors.base import Executor
from harness.executors.local.executor import LocalExecutor
from harness.executors.slurm.executor import SlurmExecutor
from harness.records import Launch

# The first that accepts a submission gets it, and the local one accepts any.
EXECUTORS: dict[str, type[Executor]] = {kind.name: kind for kind in (SlurmExecutor, LocalExecutor)}


def open_executors(local: LocalExecutor, launch_of: Callable[[int], Launch]) -> dict[str, Executor]:
    """Return an instance of each executor, by name. `launch_of` gives an experiment's present launch."""
    return {executor.name: executor for executor in (local, SlurmExecutor(launch_of))}
