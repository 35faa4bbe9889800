"""The ways in: a file or a stored config, with `--config a.b=value` overrides on top."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config.diagnostics import validate
from harness.config.experiment import ExperimentConfig
from harness.config.old_spellings import replace_old_spellings, upgrade
from harness.config.problems import ConfigError, Problem, SourceLocation, dotted, shortened
from harness.config.secrets import hidden_values_in, override_as_shown, without_secrets
from harness.config.sections.length import UNITS
from harness.config.yaml.reader import MAX_DEPTH, Document, read_text, read_yaml
from harness.config.yaml.writer import write_yaml
from harness.errors import InputError
from harness.text import HIDDEN

Say = Callable[[str], object]
_LENGTH_KEYS = ("max_length", "min_validation_period", "min_checkpoint_period")


def _to_nobody(_: str) -> None:
    pass


def load_config(path: Path, overrides: Sequence[str] = (), say: Say = _to_nobody) -> ExperimentConfig:
    """`say` is given each notice about a valid file."""
    return _checked(read_yaml(read_text(path), str(path)), overrides, say)


def upgraded_values(path: Path, overrides: Sequence[str], say: Say) -> dict[str, Any]:
    """Return the keys that a valid file sets, in today's spelling and with its secrets hidden."""
    _checked(document := read_yaml(read_text(path), str(path)), overrides, say)
    values = without_secrets(document.value)
    if HIDDEN in repr(values):
        say(f"Variables' values and passwords show as {HIDDEN}. Copy them over from {path}.")
    return values


def config_from(values: Mapping[str, Any], overrides: Sequence[str] = (), say: Say = _to_nobody) -> ExperimentConfig:
    """From a program's dict. Its paths and tuples become text and lists."""
    try:
        plain = json.loads(json.dumps(dict(values), default=os.fspath))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The config holds what YAML could not: {error}. Use plain values.") from None
    return _checked(Document(plain, {(): SourceLocation("the config")}), overrides, say)


def yaml_values(text: str, source: str = "the config") -> dict[str, Any]:
    document = read_yaml(text, source)
    if not isinstance(document.value, dict):
        document.problems.append(Problem(SourceLocation(source), (), "expected a mapping of a config's keys."))
    if document.problems:
        raise ConfigError(document.problems)
    return dict(document.value)


def overrides_in(path: Path) -> list[str]:
    """A file with some of a config's keys, as one override for each."""

    def flattened(section: dict[str, Any], prefix: str) -> Iterator[str]:
        for key, value in section.items():
            nests = isinstance(value, dict) and value and "type" not in value and all(map(str.isidentifier, value))
            yield from flattened(value, f"{prefix}{key}.") if nests else [f"{prefix}{key}={write_yaml(value)}"]

    return list(flattened(yaml_values(read_text(path), str(path)), ""))


def override_config(config: ExperimentConfig, overrides: Sequence[str]) -> ExperimentConfig:
    values, location = config.as_dict(), SourceLocation("the stored config")
    return _checked(Document(values, {(): location}, ignored=values.pop("ignored")), overrides, _to_nobody)


def check_has_its_secrets(config: ExperimentConfig) -> None:
    """Refuse to run a config that was copied from a command's output, where its secrets were hidden."""
    if names := hidden_values_in(config.as_dict()):
        raise InputError(f"The value of {', '.join(names)} is {HIDDEN}, as commands show it. Give the real one.")


def _checked(document: Document, overrides: Sequence[str], say: Say) -> ExperimentConfig:
    if isinstance(document.value, dict):
        _apply_all(document, overrides)
        upgrade(document)
    config = validate(document)
    for notice in document.notices:
        say(notice)
    return config


def _apply_all(document: Document, overrides: Sequence[str]) -> None:
    for override in overrides:
        place = SourceLocation(f"--config {shortened(override_as_shown(override))}")
        try:
            _apply(document, override, place)
        except ConfigError as error:
            document.problems += [Problem(place, p.path, p.message) for p in error.problems]


def _apply(document: Document, override: str, place: SourceLocation) -> None:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        raise ConfigError([Problem(place, (), "expected KEY=VALUE, as in hyperparameters.lr=0.01.")])
    value = read_yaml(text.encode(errors="replace").decode(), place.source)
    if value.problems:
        raise ConfigError(value.problems)
    section = document.value
    for depth, step in enumerate(path[:-1], start=1):
        if section.get(step) is None or (path[-1] in UNITS and step in _LENGTH_KEYS and type(section[step]) is int):
            section[step] = {}
            document.locations[path[:depth]] = place
        section = section[step]
        if not isinstance(section, dict):
            message = f"`{dotted(path[:depth])}` is not a mapping. Set it as a whole."
            raise ConfigError([Problem(place, path, message)])
    if path[-1] in UNITS and path[0] not in ("hyperparameters", "data"):
        for unit in UNITS:  # a length has one unit, so the new one replaces the old
            section.pop(unit, None)
    section[path[-1]] = value.value
    replace_old_spellings(document.value, path)
    document.locations = {known: at for known, at in document.locations.items() if known[: len(path)] != path}
    document.locations[path] = place
