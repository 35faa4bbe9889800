"""Decides which executor an experiment runs on, and with which Python, variables and slots."""

import dataclasses
import sys

from harness.config.experiment import ExperimentConfig
from harness.executors.registry import EXECUTORS
from harness.records import CHOOSE_A_PYTHON, Launch
from harness.scheduler.daemon import can_import
from harness.service.submit.dependency_check import check_libraries
from harness.store.home import Home


def launch_for(config: ExperimentConfig, in_foreground: bool = False) -> Launch:
    """Return the launch that this process gives the config, or raise InputError if its trials could never start."""
    check_libraries(config)
    return _offer(config, in_foreground)


def launch_to_go_on(config: ExperimentConfig, earlier: Launch) -> Launch:
    """Return the launch for an experiment that goes on, with this process's variables and slots."""
    launch = with_its_own_python(_offer(config, in_foreground=False), earlier)
    if launch.python == sys.executable:
        check_libraries(config)
    return launch


def with_its_own_python(launch: Launch, earlier: Launch) -> Launch:
    """Lay a launch over an earlier one, but keep that one's Python while it exists. Its libraries decide the bits."""
    launch = launch.over(earlier)
    if earlier.python == launch.python or not can_import(earlier.python, "harness.worker.entry", earlier.environment):
        return launch
    kept = {name: earlier.environment[name] for name in CHOOSE_A_PYTHON if name in earlier.environment}
    return dataclasses.replace(launch, python=earlier.python, environment=launch.environment | kept)


def _offer(config: ExperimentConfig, in_foreground: bool) -> Launch:
    offers = (executor.launch_for(config, Home.open(), in_foreground) for executor in EXECUTORS.values())
    return next(launch for launch in offers if launch is not None)
