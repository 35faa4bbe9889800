"""Which keys each searcher needs and takes. They are checked on the raw document, so that all faults show at once."""

from collections.abc import Iterator
from typing import Any

from harness.config.problems import Finding
from harness.config.sections.base import section_of
from harness.config.sections.hyperparameters import leaves
from harness.config.sections.length import UNITS

_HALVING = ("max_trials", "max_concurrent_trials", "divisor", "stop_once")
_KEYS = {
    "single": (),
    "random": ("max_trials", "max_concurrent_trials"),
    "tpe": ("max_trials", "max_concurrent_trials"),
    "grid": ("max_concurrent_trials",),
    "async_halving": (*_HALVING, "num_rungs"),
    "adaptive_asha": (*_HALVING, "max_rungs", "mode", "bracket_rungs"),
}
_REQUIRED = {"max_trials": 32, "num_rungs": 3}  # by every searcher that takes them, with a value to suggest


def check_searcher(raw: dict[str, Any], is_a_command: bool) -> Iterator[Finding]:
    section = raw.get("searcher")
    if not isinstance(section, dict):
        return
    given = {key: value for key, value in section.items() if value is not None}
    yield from _check_length(given, raw.get("min_validation_period"), is_a_command)
    yield from _check_patience(given, raw.get("min_validation_period"), is_a_command)
    name = given.get("name")
    if not isinstance(name, str) or name not in _KEYS:
        return
    for key in given:
        takers = [each for each in _KEYS if key in _KEYS[each]]
        if takers and name not in takers:
            yield ("searcher", key), f"the {name} searcher does not take it. Remove it, or use {' or '.join(takers)}."
    for key, example in _REQUIRED.items():
        if key in _KEYS[name] and key not in given:
            yield ("searcher", key), f"is required. Add it, as in `{key}: {example}`."
    yield from _check_counts(name, given)
    if name == "grid":
        yield from _check_grid(section_of(raw, "hyperparameters"))


def _check_patience(given: dict[str, Any], validation_period: Any, is_a_command: bool) -> Iterator[Finding]:
    if "patience" not in given and given.get("min_delta"):
        yield ("searcher", "min_delta"), "applies to `patience`. Add that, as in `patience: 3`."
    if "patience" in given and not (is_a_command or _is_periodic(validation_period)):
        yield (
            ("searcher", "patience"),
            "counts validations, and only the last batch has one. Set `min_validation_period`.",
        )


def _is_periodic(period: Any) -> bool:
    return isinstance(period, dict) and any(period.values())


def _check_grid(hyperparameters: dict[str, Any]) -> Iterator[Finding]:
    for path, leaf in leaves(hyperparameters, ("hyperparameters",)):
        if isinstance(leaf, dict) and leaf["type"] in ("int", "double", "log") and leaf.get("count") is None:
            yield path, "a grid needs the number of points in each range. Add it, as in `count: 3`."


def _check_counts(name: str, given: dict[str, Any]) -> Iterator[Finding]:
    brackets, trials = given.get("bracket_rungs"), given.get("max_trials")
    if isinstance(brackets, list) and type(trials) is int and len(brackets) > trials:
        yield ("searcher", "max_trials"), f"{len(brackets)} brackets need a trial each. Raise it, or drop a bracket."
    at_once = given.get("max_concurrent_trials")
    if name == "tpe" and type(at_once) is int and type(trials) is int and not 0 < at_once < max(trials, 2):
        fix = "Give a small number, such as 4."
        yield ("searcher", "max_concurrent_trials"), f"with {at_once}, tpe has no result to learn from. {fix}"


def _check_length(given: dict[str, Any], validation_period: Any, is_a_command: bool) -> Iterator[Finding]:
    metric, count = given.get("time_metric"), given.get("max_length")
    if ("max_time" in given) != (metric is not None):
        missing, example = ("max_time", "max_time: 20") if metric else ("time_metric", "time_metric: epochs")
        yield ("searcher", missing), f"time_metric and max_time go together. Add it, as in `{example}`."
    elif is_a_command:
        if metric is None and "max_length" not in given and given.get("name") in ("async_halving", "adaptive_asha"):
            yield ("searcher", "max_time"), "rungs need a length. Add `time_metric: batches` and `max_time: 1000`."
    elif type(count) in (int, float):
        examples = f"{{batches: {count}}} or {{epochs: {count}}}"
        yield ("searcher", "max_length"), f"expected a unit, as in {examples}, got {count}."
    elif metric in UNITS:
        return
    elif "max_length" not in given:
        why = f" as a bound, since only the trial knows its {metric}" if metric else ""
        yield ("searcher", "max_length"), f"is required{why}. Add it, as in `max_length: {{batches: 1000}}`."
    elif metric is not None and not _is_periodic(validation_period):
        yield ("searcher", "time_metric"), f"{metric} is read at validations. Set `min_validation_period`."
