"""The credentials that a config may hold, so that they reach no log, checkpoint or output."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

HIDDEN = "********"
SECRET_KEYS = ("access_key", "secret_key", "connection_string", "credential")
_SECRET_VARIABLE = re.compile(
    r"\b((?:AWS|AZURE|FSSPEC)_\w*(?:KEY|KEY_ID|TOKEN|SECRET|STRING|PASSWORD|CREDENTIAL))\W*[=:]"
)


def _assignments(config: dict[str, Any]) -> Iterator[list[str]]:
    variables = config["environment"]["environment_variables"]
    yield from variables.values() if isinstance(variables, dict) else [variables]


def without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """Changes `config`, a config's dict."""
    storage = config["checkpoint_storage"]
    storage.update({key: HIDDEN for key in SECRET_KEYS if storage[key] is not None})
    for assignments in _assignments(config):
        assignments[:] = [f"{m[1]}={HIDDEN}" if (m := _SECRET_VARIABLE.match(each)) else each for each in assignments]
    return config


def secrets_in(config: dict[str, Any]) -> list[str]:
    in_storage = (config["checkpoint_storage"][key] for key in SECRET_KEYS)
    return [*filter(None, in_storage), *secrets_among(each for listed in _assignments(config) for each in listed)]


def secrets_among(assignments: Iterable[str]) -> list[str]:
    values = (each.partition("=")[2] for each in assignments if _SECRET_VARIABLE.match(each))
    return list(filter(None, values))


def may_hold_a_secret(text: str) -> bool:
    return any(name in text for name in SECRET_KEYS) or _SECRET_VARIABLE.search(text) is not None


def override_as_shown(override: str) -> str:
    key = override.partition("=")[0]
    return f"{key}={HIDDEN}" if may_hold_a_secret(override) and "=" in override else override
