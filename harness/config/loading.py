"""Loads a config from a file, a dict or the store, and applies `--config a.b=value` overrides to it."""

import copy
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config.diagnostics import validate
from harness.config.experiment import ExperimentConfig
from harness.config.likely_mistakes import FREE_SECTIONS, notes_on_new_keys, notes_on_ranges
from harness.config.metric_direction import choose_direction, is_smaller_better
from harness.config.old_spellings import replace_old_spellings, upgrade
from harness.config.problems import ConfigError, Problem, SourceLocation, dotted, shortened
from harness.config.secrets import hidden_values_in, override_as_shown, without_secrets
from harness.config.sections.length import LENGTH_PATHS, UNITS
from harness.config.yaml.reader import MAX_DEPTH, Document, read_text, read_yaml
from harness.config.yaml.writer import write_yaml
from harness.errors import InputError
from harness.text import HIDDEN

Say = Callable[[str], object]
_LENGTH_KEYS = [path[-1] for path in LENGTH_PATHS]
_THE_COMMAND = SourceLocation("the command")
_LAUNCHED_RANKS = re.compile(
    r"(torchrun|accelerate launch)( (?!\S+\.py )\S+)*? --(nproc[-_]per[-_]node|num[-_]processes)[ =](?P<count>\d{1,6}) "
)


def _say_nothing(_: str) -> None:
    pass


def load_config(
    path: Path, overrides: Sequence[str] = (), say: Say = _say_nothing, command: Sequence[str] = ()
) -> ExperimentConfig:
    """Read and validate an experiment file, and pass each notice about it to `say`. A command is its entrypoint."""
    document = read_yaml(read_text(path), str(path))
    if command and isinstance(document.value, dict):
        document.value["entrypoint"] = as_entrypoint(command)
        document.locations[("entrypoint",)] = _THE_COMMAND
    as_written = copy.deepcopy(document.value)
    config = _to_config(document, overrides, say)
    for note in notes_on_new_keys(as_written, document.value):
        say(note)
    return config


def config_for(command: Sequence[str], overrides: Sequence[str], say: Say) -> ExperimentConfig:
    """Return the config of a command that has no experiment file. It has a slot for each rank that it launches."""
    values: dict[str, Any] = {"entrypoint": as_entrypoint(command), "searcher": {"name": "single", "metric": "loss"}}
    if ranks := _LAUNCHED_RANKS.match(" ".join(command)):
        values["resources"] = {"slots_per_trial": int(ranks["count"])}
    return _to_config(Document(values, {(): _THE_COMMAND}), overrides, say)


def as_entrypoint(command: Sequence[str]) -> str | list[str]:
    """Return the words. One word alone was quoted as a whole, and so is a line for the shell."""
    return command[0] if len(command) == 1 else list(command)


def upgraded_values(path: Path, overrides: Sequence[str], say: Say) -> dict[str, Any]:
    """Return the keys that a valid file sets, in today's spelling and with its secrets hidden."""
    document = read_yaml(read_text(path), str(path))
    _to_config(document, overrides, say)
    values = without_secrets(document.value)
    if HIDDEN in repr(values):
        say(f"Variables' values and passwords show as {HIDDEN}. Copy them over from {path}.")
    return values


def config_from(values: Mapping[str, Any], overrides: Sequence[str] = (), say: Say = _say_nothing) -> ExperimentConfig:
    """Validate a config that a program gives as a dict. Its paths, tuples and arrays become plain values."""
    try:
        plain = json.loads(json.dumps(dict(values), default=_as_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The config holds what YAML could not: {error}. Use plain values.") from None
    return _to_config(Document(plain, {(): SourceLocation("the config")}), overrides, say)


def _as_plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, and tensors
        return value.tolist()
    raise TypeError(f"an object of the class {type(value).__name__}")


def config_of_document(document: Document, say: Say) -> ExperimentConfig:
    return _to_config(document, (), say)


def yaml_values(text: str, source: str = "the config") -> dict[str, Any]:
    document = read_yaml(text, source)
    if not isinstance(document.value, dict):
        document.problems.append(Problem(SourceLocation(source), (), "expected a mapping of a config's keys."))
    if document.problems:
        raise ConfigError(document.problems)
    return dict(document.value)


def overrides_in(path: Path) -> list[str]:
    """Return one override for each key in a file that holds part of a config."""
    return list(_as_overrides(yaml_values(read_text(path), str(path))))


def _as_overrides(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict) and value and "type" not in value and all(map(str.isidentifier, value)):
            yield from _as_overrides(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={write_yaml(value)}"


def override_config(config: ExperimentConfig, overrides: Sequence[str]) -> ExperimentConfig:
    values, location = config.as_dict(), SourceLocation("the stored config")
    changed = _to_config(Document(values, {(): location}, ignored=values.pop("ignored")), overrides, _say_nothing)
    direction = is_smaller_better(changed.searcher.metric)
    is_given = any("smaller_is_better" in override for override in overrides)
    if changed.searcher.metric == config.searcher.metric or direction is None or is_given:
        return changed
    # The stored direction was that of another metric.
    return changed.model_copy(update={"searcher": changed.searcher.model_copy(update={"smaller_is_better": direction})})


def check_has_its_secrets(config: ExperimentConfig) -> None:
    """Refuse to run a config that was copied from a command's output, where its secrets were hidden."""
    if names := hidden_values_in(config.as_dict()):
        raise InputError(f"The value of {', '.join(names)} is {HIDDEN}, as commands show it. Give the real one.")


def _to_config(document: Document, overrides: Sequence[str], say: Say) -> ExperimentConfig:
    if isinstance(document.value, dict):
        for override in overrides:
            location = SourceLocation(f"--config {shortened(override_as_shown(override))}")
            try:
                _apply(document, override, location)
            except ConfigError as error:
                document.problems += [Problem(location, problem.path, problem.message) for problem in error.problems]
        upgrade(document)
        choose_direction(document)
    config = validate(document)
    for notice in (*document.notices, *notes_on_ranges(config.hyperparameters)):
        say(notice)
    return config


def _apply(document: Document, override: str, location: SourceLocation) -> None:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        raise ConfigError([Problem(location, (), "expected KEY=VALUE, as in hyperparameters.lr=0.01.")])
    value = read_yaml(text.encode(errors="replace").decode(), location.source)
    if value.problems:
        raise ConfigError(value.problems)
    section = document.value
    for depth, step in enumerate(path[:-1], start=1):
        if section.get(step) is None or (path[-1] in UNITS and step in _LENGTH_KEYS and type(section[step]) is int):
            section[step] = {}
            document.locations[path[:depth]] = location
        section = section[step]
        if not isinstance(section, dict):
            message = f"`{dotted(path[:depth])}` is not a mapping. Set it as a whole."
            raise ConfigError([Problem(location, path, message)])
    if path[-1] in UNITS and path[0] not in FREE_SECTIONS:
        for unit in UNITS:  # a length has one unit, so the new one replaces the old
            section.pop(unit, None)
    section[path[-1]] = value.value
    replace_old_spellings(document.value, path)
    document.locations = {known: at for known, at in document.locations.items() if known[: len(path)] != path}
    document.locations[path] = location
