"""Notes on what is valid in a config, and probably not what its writer meant."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.metric_direction import note_on_direction
from harness.config.problems import KeyPath, dotted
from harness.config.sections.base import section_of
from harness.config.sections.hyperparameters import LogRange, is_a_group, ranges
from harness.errors import nearest

FREE_SECTIONS = ("hyperparameters", "data")


def notes_on_overrides(before: ExperimentConfig, after: ExperimentConfig) -> list[str]:
    """Return the notes on what overrides have changed in a stored config."""
    notes = notes_on_new_keys(before.as_dict(), after.as_dict())
    if after.searcher.metric != before.searcher.metric:
        notes.append(note_on_direction(after.searcher.metric, after.searcher.smaller_is_better))
    return notes


def notes_on_new_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Name the keys that overrides have added to a section in which any name is valid, even a mistyped one."""
    sections = ((section_of(dict(before), name), section_of(dict(after), name), (name,)) for name in FREE_SECTIONS)
    return [note for each in sections for note in _new_keys(*each)]


def _new_keys(known: dict[str, Any], section: dict[str, Any], path: KeyPath) -> Iterator[str]:
    for key, value in section.items():
        if key not in known:
            guess = f" Did you mean {dotted((*path, near))}?" if (near := nearest(key, known)) else ""
            yield f"{dotted((*path, key))} is new, and has an effect only if the trial's code reads it.{guess}"
        elif is_a_group(value) and is_a_group(known[key]):
            yield from _new_keys(known[key], value, (*path, key))


def notes_on_ranges(hyperparameters: Mapping[str, Any]) -> Iterator[str]:
    """Name the ranges of a valid section that lack their type, or have values in place of exponents."""
    yield from _untyped_ranges(hyperparameters, ("hyperparameters",))
    for path, leaf in ranges(hyperparameters).items():
        if isinstance(leaf, LogRange) and leaf.base > 1 and 0 < 10 * leaf.minval <= leaf.maxval <= 1:
            drawn = f"from {leaf.base**leaf.minval:.4g} to {leaf.base**leaf.maxval:.4g}"
            meant = f"minval: {math.log(leaf.minval, leaf.base):.3g}, maxval: {math.log(leaf.maxval, leaf.base):.3g}"
            yield (
                f"{dotted(('hyperparameters', *path))} goes {drawn}, since the bounds are exponents. "
                f"For {leaf.minval:g} to {leaf.maxval:g}, write {meant}."
            )


def _untyped_ranges(section: Mapping[str, Any], path: KeyPath) -> Iterator[str]:
    for key, value in section.items():
        if not is_a_group(value):
            continue
        if {"minval", "maxval"} <= value.keys() or value.keys() == {"vals"}:
            kinds = "categorical" if "vals" in value else "int, double or log"
            yield f"{dotted((*path, key))} has no `type`, so it is a constant mapping. To search it, add one: {kinds}."
        else:
            yield from _untyped_ranges(value, (*path, key))
