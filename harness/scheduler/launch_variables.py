"""The variables that an experiment has from the shell that submitted it, and from its config."""

import dataclasses
import sys

from harness.config.experiment import ExperimentConfig
from harness.executors.base import own_variables
from harness.executors.registry import EXECUTORS
from harness.policy.slots import gpus_of
from harness.records import Launch
from harness.store.store import Store


def variables_of(config: ExperimentConfig, launch: Launch) -> dict[str, str]:
    return launch.environment | config.environment.variables(on_gpu=bool(gpus_of(launch.slots)))


def renewed(launch: Launch) -> Launch:
    """Return the launch with this process's Python and variables, which may have a newer token."""
    return dataclasses.replace(launch, python=sys.executable, environment=own_variables()).over(launch)


def forget_shell_variables(store: Store) -> None:
    """Drop the submitter's variables from each experiment that can no longer need them."""
    with store.transaction():
        for experiment in store.experiments_done_with_their_variables():
            for trial in store.trials(experiment.id):
                for attempt in store.attempts(trial.id):
                    EXECUTORS[attempt.executor].forget_variables(store.folder_of(attempt))
            store.update(experiment, launch=experiment.launch.without_shell_variables())
