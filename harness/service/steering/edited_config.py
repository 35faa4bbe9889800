"""Offers a config as YAML with its secrets hidden, and turns the edited text into overrides."""

import copy
from typing import Any, NamedTuple

from harness.config.experiment import ExperimentConfig
from harness.config.loading import config_of_document
from harness.config.secrets import without_secrets
from harness.config.yaml.reader import read_yaml
from harness.config.yaml.writer import write_yaml
from harness.errors import InputError
from harness.text import HIDDEN, are_alike


class Edit(NamedTuple):
    config: ExperimentConfig
    overrides: list[str]
    notices: list[str]


def _own_keys(config: ExperimentConfig) -> dict[str, Any]:
    return config.model_dump(exclude_defaults=True, exclude={"ignored"})


def editable(config: ExperimentConfig) -> str:
    """Return the keys that are not at their defaults."""
    return write_yaml(without_secrets(_own_keys(config)))


def edit_of(config: ExperimentConfig, text: str | None) -> Edit:
    """Read an edited `editable(config)`. A secret that was left as it was shown keeps its value."""
    if text is None:
        return Edit(config, [], [])
    document, real, notices = read_yaml(text, "config"), _own_keys(config), list[str]()
    if not document.problems:
        document.value = with_secrets(document.value, without_secrets(copy.deepcopy(real)), real)
    edited = config_of_document(document, notices.append)
    before, after = (each.model_dump(exclude={"ignored"}) for each in (config, edited))
    changed = {key: write_yaml(value) for key, value in after.items() if not are_alike(value, before[key])}
    if key := next((key for key, value in changed.items() if HIDDEN in value), None):
        raise InputError(
            f"{key} has an edited value with {HIDDEN} in it, which stands for a secret. Give the real one."
        )
    shown = edited.as_shown()
    if key := next(
        (key for key, value in shown.items() if not are_alike(config.secrets.hidden_in(value), value)), None
    ):
        raise InputError(
            f"{key} holds a secret that would be shown, since the edit has changed where it was set. "
            f"Replace the {HIDDEN} there too."
        )
    return Edit(edited, [f"{key}={value}" for key, value in changed.items()], notices)


def with_secrets(edited: Any, shown: Any, real: Any) -> Any:
    """Return the edited value with each part that is as it was shown replaced by the real one."""
    if isinstance(edited, dict) and isinstance(shown, dict):
        return {k: with_secrets(v, shown[k], real[k]) if k in shown else v for k, v in edited.items()}
    if are_alike(edited, shown):
        return real
    if isinstance(edited, list) and isinstance(shown, list):
        matches = ([i for i, each in enumerate(shown) if are_alike(each, item)] for item in edited)
        return [real[found[0]] if len(found) == 1 else item for item, found in zip(edited, matches, strict=True)]
    return edited
