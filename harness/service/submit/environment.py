"""Decides which executor an experiment runs on, and with which Python, variables and slots."""

from harness.config.experiment import ExperimentConfig
from harness.executors.registry import EXECUTORS
from harness.records import Launch
from harness.service.submit.dependency_check import check_libraries
from harness.store.home import Home


def launch_for(config: ExperimentConfig, in_foreground: bool = False) -> Launch:
    """Return the launch that this process gives the config, or raise InputError if its trials could never start."""
    check_libraries(config)
    offers = (executor.launch_for(config, Home.open(), in_foreground) for executor in EXECUTORS.values())
    return next(launch for launch in offers if launch is not None)
