"""Activates, continues and forks. `OwnEnvironment.command` runs these, so this process's variables are the trial's."""

import os

from typing_extensions import TypedDict

from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.policy.slots import gpus_of
from harness.records import ExperimentRecord
from harness.service import control
from harness.service.forking import create as forking
from harness.service.forking.plan import config_to_fork, history_of
from harness.service.steering.edited_config import edit_of, editable
from harness.snapshots.mentions import Mentions
from harness.store.store import Store
from harness.text import abbreviate


class EditableConfig(TypedDict):
    yaml: str
    has_its_shells_variables: bool  # An experiment forgets them when it ends.


class Notes(TypedDict):
    notes: list[str]


def config_to_continue_with(store: Store, experiment_id: int) -> EditableConfig:
    experiment = store.experiment(experiment_id)
    return _offered(experiment, experiment.config)


def config_to_fork_with(store: Store, trial_id: int) -> EditableConfig:
    experiment, trial = store.experiment_of(trial_id), store.trial(trial_id)
    history_of(store, experiment, trial)  # This refuses a trial that cannot be forked, before anything is typed.
    return _offered(experiment, config_to_fork(experiment, trial))


def _offered(experiment: ExperimentRecord, config: ExperimentConfig) -> EditableConfig:
    return EditableConfig(yaml=editable(config), has_its_shells_variables=experiment.launch.has_shell_variables)


def activate(store: Store, experiment_id: int) -> None:
    experiment = store.experiment(experiment_id)
    _check_has_its_variables(store, experiment, experiment.config, f"experiment activate {experiment_id}")
    control.activate(store, experiment_id)


def continue_(store: Store, experiment_id: int, config_text: str | None) -> Notes:
    experiment = store.experiment(experiment_id)
    edit = edit_of(experiment.config, config_text)
    _check_has_its_variables(store, experiment, edit.config, f"experiment continue {experiment_id}")
    return Notes(notes=edit.notices + control.continue_(store, experiment_id, edit.overrides))


def fork(store: Store, trial_id: int, at_batch: int | None, config_text: str | None, is_paused: bool) -> forking.Forked:
    parent = store.experiment_of(trial_id)
    edit = edit_of(config_to_fork(parent, store.trial(trial_id)), config_text)
    _check_has_its_variables(store, parent, edit.config, f"trial fork {trial_id}")
    forked = forking.fork(store, trial_id, at_batch, edit.overrides, is_paused)
    forked["notes"][:0] = edit.notices
    return forked


def _check_has_its_variables(
    store: Store, experiment: ExperimentRecord, config: ExperimentConfig, command: str
) -> None:
    """Refuse to go on without a forgotten variable that the code names, since it might fall back on other data."""
    launch = experiment.launch
    lacking = set(launch.forgotten) - {"PWD", *os.environ, *config.environment.variables(bool(gpus_of(launch.slots)))}
    if lacking and (named := sorted(lacking & Mentions(store.home.snapshot_of(experiment), config).variables())):
        raise InputError(
            f"The code of experiment {experiment.id} names {abbreviate(named)}, which the shell that submitted it had "
            "set, and which it has since forgotten. Add NAME=value under environment.environment_variables, or run "
            f"`harness {command}` from a shell that has the value."
        )
