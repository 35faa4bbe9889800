"""The ways in: a file or a stored config, with `--config a.b=value` overrides on top."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.length import UNITS
from harness.config.problems import ConfigError, Place, Problem, dotted, shortened
from harness.config.secrets import override_as_shown
from harness.config.text_file import read_text
from harness.config.validation import STORED, validate
from harness.config.yaml_reader import MAX_DEPTH, Document, read_yaml
from harness.errors import InputError


def load_config(path: Path, overrides: Sequence[str] = ()) -> ExperimentConfig:
    return _with_overrides(read_yaml(read_text(path), str(path)), overrides)


def config_from(values: Mapping[str, Any], overrides: Sequence[str] = ()) -> ExperimentConfig:
    """From a program's dict. Its paths and tuples become text and lists."""
    try:
        plain = json.loads(json.dumps(dict(values), default=os.fspath))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The config holds what YAML could not: {error}. Use plain values.") from None
    return _with_overrides(Document(plain, {(): Place("the config")}), overrides)


def override_config(config: ExperimentConfig, overrides: Sequence[str]) -> ExperimentConfig:
    return _with_overrides(Document(config.as_dict(), {(): STORED}), overrides)


def _with_overrides(document: Document, overrides: Sequence[str]) -> ExperimentConfig:
    for override in overrides if isinstance(document.value, dict) else ():
        place = Place(f"--config {shortened(override_as_shown(override))}")
        try:
            _apply(document, override, place)
        except ConfigError as error:
            document.problems += [Problem(place, p.path, p.message) for p in error.problems]
    return validate(document)


def _apply(document: Document, override: str, place: Place) -> None:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        raise ConfigError([Problem(place, (), "expected KEY=VALUE, as in hyperparameters.lr=0.01.")])
    value = read_yaml(text.encode(errors="replace").decode(), place.source)
    if value.problems:
        raise ConfigError(value.problems)
    section = document.value
    for depth, step in enumerate(path[:-1], start=1):
        if section.get(step) is None:
            section[step] = {}
            document.places[path[:depth]] = place
        section = section[step]
        if not isinstance(section, dict):
            message = f"`{dotted(path[:depth])}` is not a mapping. Set it as a whole."
            raise ConfigError([Problem(place, path, message)])
    if path[-1] in UNITS and path[0] not in ("hyperparameters", "data"):
        for unit in UNITS:  # a length has one unit, so the new one replaces the old
            section.pop(unit, None)
    section[path[-1]] = value.value
    document.places = {known: at for known, at in document.places.items() if known[: len(path)] != path}
    document.places[path] = place
